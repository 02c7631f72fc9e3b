"""Find the interpreter that a task asks for, and describe it."""

import glob
import os
import re
import subprocess
import sys
import sysconfig

from . import dists
from .lines import without_login
from .protocol import InstallError, Interpreter, PythonRequest, say
from .tools import find_uv

VERSION = "{}.{}.{}".format(*sys.version_info)
# Each of these holds one folder for each interpreter.
_STORES = ("$UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python", "$PYENV_ROOT/versions", "~/.pyenv/versions")


def describe() -> Interpreter:
    """Describe the running interpreter."""
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": "/", "platbase": "/"})
    sites = [path for path in sys.path if path.endswith(("/site-packages", "/dist-packages")) and os.path.isdir(path)]
    packages = sorted(without_login(dist.frozen()) for dist in dists.installed(sites).values())
    return Interpreter(VERSION, base_executable(), sys.executable, sys.prefix, site.lstrip("/"), sites, packages)


def base_executable() -> str:
    """Return the real path of the running interpreter, outside any virtual environment."""
    outside = os.path.join(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    in_venv = sys.prefix != sys.base_prefix and os.path.exists(outside)
    return os.path.realpath(outside if in_venv else sys.executable)


def choose(request: PythonRequest) -> str:
    """Return the path of an interpreter for the first choice that can be met, if need be by a download."""
    versions = {sys.executable: VERSION}
    uv = find_uv() if request.may_download else None
    choices = dict(request.choices)
    for choice, prefixes in choices.items():
        found = _find(prefixes, versions)
        if not found and uv:
            say(f"Python {choice} is not here; asking uv for it")
            subprocess.run([uv, "python", "install", "--no-config", "--no-bin", choice])
            found = _find(prefixes, versions)
        if found:
            return found
    paths = {version: path for path, version in versions.items() if version}
    present = ", ".join(f"{version} ({path})" for version, path in sorted(paths.items()))
    why = "uv could not provide it" if uv else "it may not be downloaded"
    raise InstallError(
        f"Python {list(choices)[-1]} is not installed, and {why}; there is {present}",
        'install it, ask for one of these with --python, or set packages.python_mismatch = "fallback" for the queue',
    )


def fits(version: str, prefixes: "list[str]") -> bool:
    """Return whether the version starts with one of the prefixes, as 3.11.2 does with 3.11 but not with 3.1."""
    return (version + ".").startswith(tuple(prefix + "." for prefix in prefixes))


def _find(prefixes: "list[str]", versions: "dict[str, str]") -> "str | None":
    """Return the first interpreter that fits. `versions` collects the version of each one that is tried, by path."""
    for path in [sys.executable, *_candidates()]:
        if path not in versions:
            argv = [path, "-ESc", "import sys; print('%d.%d.%d' % sys.version_info[:3])"]
            answer = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, universal_newlines=True)
            versions[path] = answer.stdout.strip()
        if fits(versions[path], prefixes):
            return path
    return None


def _candidates() -> "list[str]":
    folders = [folder for folder in os.get_exec_path() if not folder.endswith("/shims")]  # pyenv's are in _STORES
    for store in _STORES:
        folders += sorted(glob.glob(os.path.expanduser(os.path.expandvars(store)) + "/*/bin"), reverse=True)
    paths = (path for folder in folders for path in sorted(glob.glob(glob.escape(folder) + "/python3*"), reverse=True))
    return [path for path in paths if re.search(r"/python3(\.\d+)?$", path) and os.access(path, os.X_OK)]
