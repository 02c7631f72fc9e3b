"""Bytecode for a base: taken from other bases where they have it, and else compiled beside the task."""

import itertools
import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from task_agent.backend import Job
from task_agent.envs.portable.orders import Interpreter
from task_agent.envs.portable.sealing import NOTES
from task_agent.envs.runner import Mount, Runner
from task_agent.host.files import walk, write_whole
from task_agent.host.locks import try_lock
from task_agent.host.processes import inherited_environment

_LOCK, _DONE = f"{NOTES}/compiling", f"{NOTES}/compiled"
_PROGRAM = Path(__file__).with_name("portable") / "compiling.py"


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


def compile_beside(job: Job, base: Path, python: Interpreter, runner: Runner | None, mounts: list[Mount]) -> None:
    """Returns at once. Does nothing if that is done or under way."""
    if (base / _DONE).exists():
        return
    with open(base / _LOCK, "a") as lock:
        if not try_lock(lock.fileno()):
            return
    if not any(entry.name.endswith(".py") for entry in walk(base / python.site)):
        (base / _DONE).touch()
        return
    program = base / NOTES / _PROGRAM.name  # where a container sees it too
    write_whole(program, _PROGRAM.read_bytes(), 0o644, durable=False)
    places = [str(base / path) for path in (program, python.site, _LOCK, _DONE)]
    argv = [python.executable, "-IS", *places, *_scripts(job)]
    if runner:
        runner.spawn(argv, [Mount(base, True), Mount(job.root), *mounts])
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


def _scripts(job: Job) -> list[str]:
    """The Python files that its command names, as a script or after `-m`. Nothing else of it may reach an argv."""
    args = job.spec.command.args
    modules = [name.replace(".", "/") for flag, name in itertools.pairwise(args) if flag == "-m"]
    names = [*args, *(module + ending for module in modules for ending in (".py", "/__main__.py"))]
    return [str(job.cwd / name) for name in names if name.endswith(".py") and os.path.isfile(job.cwd / name)]
