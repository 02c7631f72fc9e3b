"""Finding the interpreter that a task asks for, and describing it."""

import glob
import os
import re
import subprocess
import sys
import sysconfig

from . import dists
from .protocol import InstallError, Interpreter, say

_HOMES = ("$UV_PYTHON_INSTALL_DIR", "~/.local/share/uv/python", "$PYENV_ROOT/versions", "~/.pyenv/versions")
_OWN_VERSION = "{}.{}.{}".format(*sys.version_info)


def describe() -> Interpreter:
    outside = os.path.join(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    in_venv = sys.prefix != sys.base_prefix and os.path.exists(outside)
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": "/", "platbase": "/"})
    sites = [path for path in sys.path if path.endswith(("/site-packages", "/dist-packages")) and os.path.isdir(path)]
    packages = sorted(dists.without_login(dist.frozen()) for dist in dists.installed(sites).values())
    executable = os.path.realpath(outside if in_venv else sys.executable)
    return Interpreter(_OWN_VERSION, executable, sys.executable, sys.prefix, site.lstrip("/"), sites, packages)


def choose(requests: "dict[str, list[str]]", uv: str, downloads: bool) -> str:
    """The interpreter for the first request that can be met. Each lists the beginnings of the versions that meet it."""
    versions = {sys.executable: _OWN_VERSION}
    for request, accepted in requests.items():
        found = _find(accepted, versions)
        if not found and uv and downloads:
            say(f"Python {request} is not here; asking uv for it")
            subprocess.run([uv, "python", "install", "--no-config", "--no-bin", request])
            found = _find(accepted, versions)
        if found:
            return found
    present = ", ".join(
        f"{version} ({path})" for version, path in sorted({v: p for p, v in versions.items()}.items()) if version
    )
    why = "uv could not provide it" if uv and downloads else "it may not be downloaded"
    raise InstallError(
        f"Python {list(requests)[-1]} is not installed, and {why}; there is {present}",
        'install it, ask for one of these with --python, or set packages.python_mismatch = "fallback" for the queue',
    )


def fits(version: str, accepted: "list[str]") -> bool:
    return (version + ".").startswith(tuple(beginning + "." for beginning in accepted))


def _find(accepted: "list[str]", versions: "dict[str, str]") -> str:
    for path in [sys.executable, *_candidates()]:
        if path not in versions:
            argv = [path, "-ESc", "import sys; print('%d.%d.%d' % sys.version_info[:3])"]
            answer = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, universal_newlines=True)
            versions[path] = answer.stdout.strip()
        if fits(versions[path], accepted):
            return path
    return ""


def _candidates() -> "list[str]":
    folders = [folder for folder in os.get_exec_path() if not folder.endswith("/shims")]  # pyenv's own are in _HOMES
    for home in _HOMES:
        folders += sorted(glob.glob(os.path.expanduser(os.path.expandvars(home)) + "/*/bin"), reverse=True)
    paths = (path for folder in folders for path in sorted(glob.glob(glob.escape(folder) + "/python3*"), reverse=True))
    return [path for path in paths if re.search(r"/python3(\.\d+)?$", path) and os.access(path, os.X_OK)]
