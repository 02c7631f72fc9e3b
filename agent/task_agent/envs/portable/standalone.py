"""A whole environment with no agent present: in a pod, a cluster job, or an image that is being built."""

import fcntl
import hashlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

from . import interpreters
from .cache import compile_bytecode, fingerprints, seals
from .cache.downloads import DownloadCache
from .cache.fingerprints import NOTES
from .install import venvs
from .install.builder import BaseBuilder, install_local, plans_of
from .install.uv_or_pip import Installer
from .protocol import BaseManifest, Exports, InstallOptions, say
from .tools import InstallTools, find_uv

_KEPT_UNUSED_S = 30 * 24 * 3600


def build_alone(orders: "dict[str, Any]", bundle: Path, code: str, folder: str, mode: str = "") -> None:
    """Leaves activate.sh and facts.json in `folder`."""
    root, python, method = Path(os.path.abspath(folder)), interpreters.describe(), InstallOptions(*orders["method"])
    plans, origins = plans_of(orders, bundle)
    root.mkdir(parents=True, exist_ok=True)
    os.chdir(code)
    need, accepted = orders["need"]
    other = (
        [] if interpreters.fits(python.version, accepted) else [f"Python {python.version} is used in place of {need}"]
    )
    if orders["as_is"]:
        _activate(root, Path(sys.executable), python.version, python.packages, other)
        return
    with tempfile.TemporaryDirectory() as work:
        cache = os.environ.get("TASK_AGENT_ENV_CACHE")
        tools = InstallTools(find_uv(), Path(work))  # it copies: hard links would let the task change a shared cache
        downloads = DownloadCache(Path(cache or work, "uv"), say)

        def build_kept(base: Path) -> BaseManifest:
            builder.root = base
            built = downloads.install(lambda: builder.build(plans, origins))
            fingerprints.flush(downloads.root)
            return built

        if mode == "--globally":
            os.environ.update(UV_BREAK_SYSTEM_PACKAGES="1", PIP_BREAK_SYSTEM_PACKAGES="1")
            builder = BaseBuilder(None, python, False, method, tools)
            built = builder.build(plans, origins)
            installer = Installer(None, python, [], method, tools)
        else:
            builder = BaseBuilder(root / "base", python, orders["on_own_packages"], method, tools)
            if cache:
                key = json.dumps([orders["key"], python, os.environ.get("TASK_AGENT_IMAGE_ID")])
                base, built = _kept(Path(cache, "envs", hashlib.sha256(key.encode()).hexdigest()[:24]), build_kept)
            else:
                base, built = root / "base", builder.build(plans, origins)
            shutil.rmtree(root / "layer", ignore_errors=True)
            venvs.create_layer(root / "layer", python, base, Exports(*built.exports))
            installer = Installer(root / "layer", python, [str(base / python.site), *builder.below], method, tools)
        local = plans[built.plan].for_layer
        if local:
            downloads.install_quickly(lambda: install_local(installer, plans[built.plan], local), len(local))
    packages = orders["indexes"][built.plan] + built.packages + plans[built.plan].local
    _activate(root, Path(installer.python), python.version, packages, other + built.substitutions)


def _kept(stem: Path, build: "Callable[[Path], BaseManifest]") -> "tuple[Path, BaseManifest]":
    """Find or build a base on a volume. One that has changed is passed over but stays, since it may be in use."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{stem}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        bases = (Path(f"{stem}-{number}") for number in itertools.count())
        base = next(base for base in bases if not (seals.sealed_at(base) and seals.check(base)))
        if seals.sealed_at(base):
            say("reusing the environment that an earlier task built")
            os.utime(base / NOTES)
        else:
            _delete_unused(stem.parent)
            seals.remove(base)
            built = build(base)
            (base / "built.json").write_text(json.dumps(built))
            seals.seal(base)
        if not (base / seals.COMPILED).exists():  # before the task, since nothing in a pod outlives it
            places = [base / "lib", base / NOTES / "compiling", base / seals.COMPILED, base]
            subprocess.run([sys.executable, "-IBS", compile_bytecode.__file__, *map(str, places)])
            seals.check(base)  # which adds the bytecode to the fingerprint
        fingerprints.flush(base)
        return base, BaseManifest(*json.loads((base / "built.json").read_text()))


def _delete_unused(folder: Path) -> None:
    for notes in folder.glob("*/" + NOTES):
        if notes.stat().st_mtime < time.time() - _KEPT_UNUSED_S:
            seals.remove(notes.parent)


def _activate(root: Path, python: Path, version: str, packages: "list[str]", substitutions: "list[str]") -> None:
    for substitution in substitutions:
        say(substitution)
    facts = {"python": version, "packages": packages, "substitutions": substitutions}
    (root / "facts.json").write_text(json.dumps(facts))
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
