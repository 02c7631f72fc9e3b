"""Bytecode for a base: taken from other bases where they have it, and else compiled beside the task."""

import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from task_agent.envs.context import Mount, Runner
from task_agent.envs.portable.sealing import NOTES
from task_agent.host.files import walk
from task_agent.host.processes import inherited_environment
from task_agent.host.setup import try_lock

_LOCK, _DONE = f"{NOTES}/compiling", f"{NOTES}/compiled"
# A package's own tests are a large part of many, and tasks do not import them.
_COMPILE = """import compileall, contextlib, fcntl, os, re, sys
site, lock, done = sys.argv[1:]
with contextlib.suppress(OSError):
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    if os.getsid(0) == os.getpid():  # else the kernel gives each session an equal share
        with open("/proc/self/autogroup", "w") as group:
            group.write("19")
with open(lock, "a") as held:
    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    compileall.compile_dir(site, maxlevels=99, quiet=2, rx=re.compile(re.escape(site) + ".*/tests/"))
    open(done, "w").close()
"""


def borrow(base: Path, site: str) -> None:
    """Links the bytecode that other bases have for the very same files."""
    own = base / site
    others = [other / site for other in base.parent.iterdir() if other != base and (other / NOTES).is_dir()]
    others.sort(key=lambda other: not (other.parents[2] / _DONE).exists())
    for metadata in own.glob("*.dist-info/METADATA"):
        source = next((other for other in others if _same(metadata, other / metadata.relative_to(own))), None)
        if not source:
            continue
        record = metadata.with_name("RECORD").read_text(errors="replace").splitlines()
        folders = {os.path.dirname(row.partition(",")[0]) for row in record if ".py," in row}
        for folder in (f"{folder}/__pycache__" for folder in folders if not folder.startswith("..")):
            _link_folder(f"{source}/{folder}", f"{own}/{folder}")


def _link_folder(source: str, target: str) -> None:
    """Python compares each with its source file, so one that belongs to another package's version does no harm."""
    with suppress(OSError):
        names = os.listdir(source)
        os.makedirs(target, exist_ok=True)
        for name in names:
            with suppress(FileExistsError):
                os.link(f"{source}/{name}", f"{target}/{name}")


def _same(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return False


def compile_beside(base: Path, site: str, python: str, runner: Runner | None, mounts: list[Mount]) -> None:
    """Returns at once. Does nothing if that is done or under way."""
    if (base / _DONE).exists():
        return
    with open(base / _LOCK, "a") as lock:
        if not try_lock(lock.fileno()):
            return
    if not any(entry.name.endswith(".py") for entry in walk(base / site)):
        (base / _DONE).touch()
        return
    argv = [python, "-ISc", _COMPILE, *(str(base / path) for path in (site, _LOCK, _DONE))]
    if runner:
        runner.spawn(argv, [Mount(base, True), *mounts])
    else:
        nowhere = subprocess.DEVNULL
        process = subprocess.Popen(
            argv,
            cwd="/",
            env=inherited_environment(),
            stdin=nowhere,
            stdout=nowhere,
            stderr=nowhere,
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()
