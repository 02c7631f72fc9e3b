"""Build a whole environment with no agent present: in a pod, or in an image that is being built."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from . import interpreters
from .cache.volume import CacheVolume
from .install import venvs
from .install.builder import BaseBuilder, install_local
from .install.uv_or_pip import Installer
from .protocol import BaseManifest, Interpreter, PythonRequest, StandaloneRequest, say
from .tools import InstallTools, find_uv


def choose_python(request: PythonRequest, root: Path) -> str:
    """Return the path of the interpreter to build for. One that is kept on a cache volume is verified first."""
    volume = CacheVolume.from_environment()
    if not volume:
        return interpreters.choose(request)
    # Without this file, build.sh takes a failure for the fault of a damaged interpreter.
    return volume.choose_python(request, on_verified=(root / ".python-verified").touch)


def build(request: StandaloneRequest, root: Path, globally: bool) -> None:
    """Build the environment for the running interpreter, and write activate.sh and facts.json into `root`.

    With `globally`, the packages go into the interpreter's own folders, and not into a base and a layer.
    """
    python = interpreters.describe()
    required, prefixes = request.required_python
    substitutions = []
    if not interpreters.fits(python.version, prefixes):
        substitutions.append(f"Python {python.version} is used in place of {required}")
    if request.use_as_is:
        executable, packages = sys.executable, python.packages
    else:
        with tempfile.TemporaryDirectory() as work:
            tools = InstallTools(find_uv(), Path(work))  # it copies: hard links would let the task change the cache
            if globally:
                executable, manifest = sys.executable, _install_globally(request, python, tools)
            else:
                executable, manifest = str(root / "layer/bin/python"), _install_layered(request, python, tools, root)
        packages = request.plans[manifest.plan].frozen(manifest.packages)
        substitutions += manifest.substitutions
    for substitution in substitutions:
        say(substitution)
    facts = {"python": python.version, "packages": packages, "substitutions": substitutions}
    (root / "facts.json").write_text(json.dumps(facts))
    _write_activate_script(root, Path(executable))


def _install_globally(request: StandaloneRequest, python: Interpreter, tools: InstallTools) -> BaseManifest:
    os.environ.update(UV_BREAK_SYSTEM_PACKAGES="1", PIP_BREAK_SYSTEM_PACKAGES="1")
    options = request.options._replace(on_own_packages=False)  # they are in the target, and not below it
    manifest = BaseBuilder(None, python, options, tools).build(request.plans)
    plan = request.plans[manifest.plan]
    install_local(Installer(None, python, options, tools), plan, plan.for_layer)
    return manifest


def _install_layered(request: StandaloneRequest, python: Interpreter, tools: InstallTools, root: Path) -> BaseManifest:
    def build_base(base: Path) -> None:
        BaseBuilder(base, python, request.options, tools).build(request.plans)

    volume = CacheVolume.from_environment()
    if volume:
        base = volume.obtain_base(request, python, build_base)
    else:
        base = root / "base"
        build_base(base)

    manifest = BaseManifest.load(base)
    layer, plan = root / "layer", request.plans[manifest.plan]
    shutil.rmtree(layer, ignore_errors=True)
    venvs.create_layer(layer, python, base, manifest.exports)
    if plan.for_layer:
        install = partial(install_local, Installer(layer, python, request.options, tools, base), plan, plan.for_layer)
        if volume:
            volume.downloads.install_quickly(install, builds=len(plan.for_layer))
        else:
            install()
    return manifest


def _write_activate_script(root: Path, python: Path) -> None:
    """Write the shell script that puts `python` first on PATH, under that name."""
    path = shlex.quote(str(python.parent))
    if not os.path.exists(python.parent / "python") or not python.samefile(python.parent / "python"):
        # A script, not a link: through a link, an interpreter would not find its own virtual environment.
        (root / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} "$@"\n', "utf-8")
        (root / "python").chmod(0o755)
        path = f"{shlex.quote(str(root))}:{path}"
    text = f'export PATH={path}:"$PATH"\n'
    if (python.parent.parent / "pyvenv.cfg").exists():
        text += f"export VIRTUAL_ENV={shlex.quote(str(python.parent.parent))}\n"
    (root / "activate.sh").write_text(text, "utf-8")
