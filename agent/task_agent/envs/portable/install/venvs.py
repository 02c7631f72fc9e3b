"""Create virtual environments that also see the packages of other folders. Bases and layers are both of this kind."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from .. import dists
from ..protocol import Exports, Interpreter

# Imports pip from the interpreter's own wheel. The wheel itself on sys.path would slow every start.
_PIP_LOADER = """import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec(__name__, [{wheel!r}])
sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
exec(spec.loader.get_code(__name__), vars(module))
"""
_PIP_SCRIPT = "import runpy\nrunpy.run_module('pip', run_name='__main__', alter_sys=True)\n"
_PYTHON_SHEBANG = re.compile(rb"#!.*python.*\n|#!/bin/sh\n'''exec' .*\n' '''\n")
_INTERPRETER_NAME = re.compile(r"(python|pypy)[\d.]*t?")


def create(root: Path, python: Interpreter, below: "list[str]") -> None:
    """Create an empty virtual environment that sees the packages in the folders `below`."""
    (root / python.site).mkdir(parents=True)
    (root / "bin").mkdir()
    (root / "lib64").symlink_to("lib")
    for name in ("python", "python3", "python" + python.version.rpartition(".")[0]):
        (root / "bin" / name).symlink_to(python.executable)
    home = os.path.dirname(python.executable)
    (root / "pyvenv.cfg").write_text(
        f"home = {home}\ninclude-system-site-packages = false\nversion = {python.version}\n", "utf-8"
    )
    # Not plain paths, which would leave the .pth files of those folders unread. pip finds what to hide from an
    # isolated build by reading this file again with a `known_paths` of its own.
    lines = "".join(f"import site; site.addsitedir({site!a}, locals().get('known_paths'))\n" for site in below)
    (root / python.site / "zz_below.pth").write_text(lines)


def create_layer(root: Path, python: Interpreter, base: Path, exports: Exports) -> None:
    """Create an attempt's own virtual environment on top of `base`."""
    create(root, python, [str(base / python.site)])
    _export(root, exports)


def _export(root: Path, exports: Exports) -> None:
    """Write the base's scripts into the layer, so that they run on its interpreter, and link the other files."""
    python = str(root / "bin" / "python")
    shebang = f"#!{python}\n"
    if len(shebang) > 127 or " " in python:  # more than the kernel takes
        shebang = f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''\n"
    for name, text in exports.scripts.items():
        with open(os.open(f"{root}/bin/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as script:
            script.write((shebang + text).encode())
    # File by file: through a linked folder, `pip install` would write into the environment below.
    for folder in {os.path.dirname(path) for path in exports.links}:
        os.makedirs(f"{root}/{folder}", exist_ok=True)
    for path, target in exports.links.items():
        os.symlink(target, f"{root}/{path}")


def provide_pip(folder: Path, spare: "str | None") -> None:
    """Put into `folder` the pip and setuptools that `python -m venv` would install, without using an index.

    `spare` is the folder of a pip, for an interpreter that brings none.
    """
    import zipfile

    folder.mkdir()
    homes = [os.path.join(os.path.dirname(os.__file__), "ensurepip", "_bundled")]
    if os.__file__.startswith("/usr/lib"):
        homes.append("/usr/share/python-wheels")
    wheels = {path.name.partition("-")[0]: path for home in reversed(homes) for path in Path(home).glob("*.whl")}
    if "setuptools" in wheels and sys.version_info < (3, 12):
        with zipfile.ZipFile(wheels["setuptools"]) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if not name.endswith((".pth", ".exe"))])
    if "pip" in wheels:
        (folder / "pip").mkdir()
        (folder / "pip/__init__.py").write_text(_PIP_LOADER.format(wheel=str(wheels["pip"])), "utf-8")
    elif spare:
        shutil.copytree(spare, folder / "pip", ignore=shutil.ignore_patterns("__pycache__"))


def exports_of(base: Path, python: Interpreter, below: "list[str]") -> Exports:
    """Collect the scripts and data files of the base, and of the interpreter's own packages `below` it."""
    files = {}
    if below:
        listed = [path for dist in dists.installed(below).values() for path in dist.files()]
        # conda's records leave out scripts and data.
        listed += map(str, Path(python.prefix).glob("*/jupyter/**/*"))
        if os.path.isdir(f"{python.prefix}/conda-meta"):
            listed += filter(_script_text, map(str, Path(python.prefix).glob("bin/*")))
        own = re.compile(re.escape(python.prefix) + "/(?:local/)?((?:bin|share|etc|include)/.*)")
        files.update({match.group(1): match.string for match in map(own.fullmatch, listed) if match})
    for folder in ("bin", "share", "etc", "include"):
        files.update({str(path.relative_to(base)): str(path) for path in base.glob(folder + "/**/*")})
    exports = Exports({}, {})
    for relative, path in files.items():
        folder, name = os.path.split(relative)
        if not os.path.isfile(path) or (folder == "bin" and _INTERPRETER_NAME.fullmatch(name)):
            continue
        text = _script_text(path) if folder == "bin" else None
        if text:
            exports.scripts[name] = text
        else:
            exports.links[relative] = path
    for name in ("pip", "pip3"):
        exports.links.pop("bin/" + name, None)
        exports.scripts[name] = _PIP_SCRIPT
    return exports


def _script_text(path: str) -> "str | None":
    """Return a Python script's text after its shebang line, or None for any other file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        data = file.read() if file.read(2) == b"#!" else b""
    shebang = _PYTHON_SHEBANG.match(b"#!" + data)
    return shebang.string[shebang.end() :].decode(errors="replace") if shebang else None
