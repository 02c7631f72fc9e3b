"""Bytecode for what tasks share: taken from other bases where they have it, and else compiled beside the task.

What a task compiles for itself stays in its private view, so no later task would gain from it.
"""

import itertools
import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from task_agent.backend import Job
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.portable.cache import fingerprints, seals
from task_agent.envs.portable.cache.fingerprints import NOTES, FileStamp
from task_agent.envs.portable.protocol import Interpreter
from task_agent.node.disk.files import walk, write_atomically
from task_agent.node.disk.locks import try_lock
from task_agent.node.environment import inherited_environment

_PROGRAM = Path(__file__).parent.with_name("portable") / "cache/compile_bytecode.py"


def borrow(base: Path, site: str) -> Iterator[FileStamp]:
    """Link the bytecode that other bases have for the very same files, and yield its stamps."""
    wanted = {metadata.relative_to(base) for metadata in (base / site).glob("*.dist-info/METADATA")}
    others = [other for other in base.parent.iterdir() if seals.sealed_at(other)]
    others.sort(key=lambda other: (not (other / seals.COMPILED).exists(), -(seals.sealed_at(other) or 0)))
    for other in others:
        common = {metadata for metadata in wanted if _same(base / metadata, other / metadata)}
        if common and (fingerprint := fingerprints.load(other)):
            wanted -= common
            rows = (row for metadata in common for row in _record(base / metadata) if ".py," in row)
            folders = {os.path.normpath(f"{site}/{row.partition(',')[0]}/../__pycache__") for row in rows}
            yield from _link(other, fingerprint, base, folders)


def _record(metadata: Path) -> list[str]:
    return metadata.with_name("RECORD").read_text(errors="replace").splitlines()


def _link(source: Path, fingerprint: fingerprints.Fingerprint, target: Path, folders: set[str]) -> Iterator[FileStamp]:
    """Python compares each with its source file, so one that belongs to another package's version does no harm."""
    listed = {path: stamp.checksum for path, stamp in fingerprint.stamps.items()} | seals.read_journal(source)
    trusted = set(fingerprint.trusted)
    for folder in folders:
        with suppress(OSError):
            os.mkdir(f"{target}/{folder}")
    for path, checksum in listed.items():
        if path.rpartition("/")[0] in folders:
            original, link = f"{source}/{path}", f"{target}/{path}"
            with suppress(OSError):
                if FileStamp.of(os.lstat(original), checksum) in trusted or fingerprints.checksum(original) == checksum:
                    os.link(original, link)
                    yield FileStamp.of(os.lstat(link), checksum)


def _same(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return False


@dataclass(frozen=True)
class BytecodeCompiler:
    """Compiles for one task's interpreter, in the background. Each call does nothing if that is done or under way."""

    job: Job
    python: Interpreter
    runner: ContainerRunner | None
    mounts: list[Mount]  # that the interpreter needs

    def compile_sealed(self, root: Path, site: Path) -> None:
        self._start(site, root, root / NOTES / "compiling", root / seals.COMPILED, sealed=True)

    def compile_users(self, site: Path, base: Path) -> None:
        """Compile packages of the user's own that lie beneath `base`, which is built anew when they change."""
        notes, name = base / NOTES, cache_key(str(site))
        if os.access(site, os.W_OK):
            self._start(site, base, notes / f"compiling-{name}", notes / f"compiled-{name}", sealed=False)

    def _start(self, site: Path, root: Path, lock: Path, done: Path, sealed: bool) -> None:
        if done.exists():
            return
        with open(lock, "a") as file:
            if not try_lock(file.fileno()):
                return
        if not any(entry.name.endswith(".py") for entry in walk(site)):
            done.touch()
            return
        program = root / NOTES / _PROGRAM.name  # where a container sees it too
        write_atomically(program, _PROGRAM.read_bytes(), 0o644, durable=False)
        places = [*map(str, (program, site, lock, done)), str(root) if sealed else ""]
        argv = [self.python.executable, "-IBS", *places, *_scripts(self.job)]
        if self.runner:
            others = [mount for mount in self.mounts if mount.path != root]
            return self.runner.spawn(argv, [Mount(root, True), Mount(self.job.root), *others])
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
