"""Provide bytecode for the folders that tasks share: link it from other bases, or compile it beside the task.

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
from task_agent.envs.portable.cache.fingerprints import META, FileStamp
from task_agent.envs.portable.protocol import Interpreter
from task_agent.node.disk.files import walk, write_atomically
from task_agent.node.disk.locks import try_lock
from task_agent.node.environment import inherited_environment

_PROGRAM = Path(seals.__file__).with_name("compile_bytecode.py")


def link_from_other_bases(base: Path, site: str) -> Iterator[FileStamp]:
    """Link the bytecode that other bases have for the very same files, and yield its stamps."""
    wanted = {metadata.relative_to(base) for metadata in (base / site).glob("*.dist-info/METADATA")}
    others = [other for other in base.parent.iterdir() if seals.sealed_at(other)]
    others.sort(key=lambda other: (not (other / seals.COMPILED).exists(), -(seals.sealed_at(other) or 0)))
    for other in others:
        common = {metadata for metadata in wanted if _is_same_file(base / metadata, other / metadata)}
        fingerprint = fingerprints.load(other) if common else None
        if fingerprint:
            wanted -= common
            rows = (row for metadata in common for row in _record(base / metadata) if ".py," in row)
            folders = {os.path.normpath(f"{site}/{row.partition(',')[0]}/../__pycache__") for row in rows}
            yield from _link(other, fingerprint, base, folders)


def _record(metadata: Path) -> list[str]:
    """Return the rows of a package's RECORD file."""
    return metadata.with_name("RECORD").read_text(errors="replace").splitlines()


def _link(source: Path, fingerprint: fingerprints.Fingerprint, target: Path, folders: set[str]) -> Iterator[FileStamp]:
    """Link the undamaged bytecode that `source` has in `folders` into `target`, and yield its stamps.

    Python compares each file with its source, so one that belongs to another version of a package does no harm.
    """
    listed = {path: stamp.checksum for path, stamp in fingerprint.stamps.items()} | seals.read_journal(source)
    trusted = set(fingerprint.trusted)
    for folder in folders:
        with suppress(OSError):
            os.mkdir(f"{target}/{folder}")
    for path, checksum in listed.items():
        if checksum is not None and path.rpartition("/")[0] in folders:
            original, link = f"{source}/{path}", f"{target}/{path}"
            with suppress(OSError):
                if FileStamp.of(os.lstat(original), checksum) in trusted or fingerprints.checksum(original) == checksum:
                    os.link(original, link)
                    yield FileStamp.of(os.lstat(link), checksum)


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return False


@dataclass(frozen=True)
class BytecodeCompiler:
    """Compiles for one task's interpreter, in the background. A folder that is done or under way is skipped."""

    job: Job
    python: Interpreter
    runner: ContainerRunner | None
    mounts: list[Mount]  # that the interpreter needs

    def compile_sealed(self, root: Path, site: Path) -> None:
        """Compile `site`, which is within the sealed folder `root`."""
        self._start(site, root, root / META / "compiling", root / seals.COMPILED, sealed=True)

    def compile_users_environment(self, site: Path, base: Path) -> None:
        """Compile the user's own packages beneath `base`. The base is built anew when they change."""
        meta, name = base / META, cache_key(str(site))
        if os.access(site, os.W_OK):
            self._start(site, base, meta / f"compiling-{name}", meta / f"compiled-{name}", sealed=False)

    def _start(self, site: Path, root: Path, lock: Path, done: Path, sealed: bool) -> None:
        if done.exists():
            return
        with open(lock, "a") as file:
            if not try_lock(file.fileno()):
                return
        if not any(entry.name.endswith(".py") for entry in walk(site)):
            done.touch()
            return
        program = root / META / _PROGRAM.name  # where a container sees it too
        write_atomically(program, _PROGRAM.read_bytes(), 0o644, durable=False)
        argv = [self.python.executable, "-IBS", *map(str, (program, site, lock, done))]
        if sealed:
            argv += ["--sealed", str(root)]
        argv += _scripts(self.job)
        if self.runner:
            others = [mount for mount in self.mounts if mount.path != root]
            self.runner.spawn(argv, [Mount(root, True), Mount(self.job.root), *others])
            return
        process = subprocess.Popen(
            argv,
            cwd="/",
            env=inherited_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()


def _scripts(job: Job) -> list[str]:
    """Return the Python files that the command names, as a script or after `-m`.

    Its other arguments may hold secrets, and must not reach the compiler's command line.
    """
    args = job.spec.command.args
    modules = [name.replace(".", "/") for flag, name in itertools.pairwise(args) if flag == "-m"]
    names = [*args, *(module + ending for module in modules for ending in (".py", "/__main__.py"))]
    return [str(job.cwd / name) for name in names if name.endswith(".py") and os.path.isfile(job.cwd / name)]
