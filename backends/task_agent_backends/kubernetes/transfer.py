"""Carrying code into a pod, and what the task wrote out of it."""

import filecmp
import os
import shutil
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, cast

from task_agent import envs
from task_agent.backend import BackendUnavailable, InvalidSpec
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import inside
from task_agent_backends.kubernetes.manifests import UV
from task_agent_backends.kubernetes.remote import Call

_PIECE_BYTES = 1 << 16


def deliver(call: Call, folders: Mapping[Path, str], with_uv: bool, scratch: Path) -> None:
    """Answers pod.sh's `deliver` with the contents of each folder, at its path in the pod."""
    answer = call.read_line()
    if b"code" in answer:
        with TemporaryFile(dir=scratch) as file:
            with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
                for folder, target in folders.items():
                    # Not the folder itself, which may be a mount point that only root can change.
                    for name in os.listdir(folder):
                        archive.add(folder / name, f"{target}/{name}")
                if with_uv and b"uv" in answer:
                    archive.add(os.path.realpath(envs.uv_path()), UV)
            with suppress(BackendUnavailable):  # if it hung up because it failed, what it said is still to be read
                call.send(b"%d\n" % file.tell())
                file.seek(0)
                while data := file.read(_PIECE_BYTES):
                    call.send(data)
        if (answer := call.read_line()) == b"unpacked\n":
            call.send(b"go\n")
            answer = call.read_line()
    if answer != b"delivered\n":
        call.finish("cannot unpack the code in the pod, whose image needs tar")


def collect(call: Call, folders: Sequence[Path], attempt: AttemptFolder) -> list[str]:
    """Unpacks the output of pod.sh's `collect`, and returns what went wrong. The pod is not trusted."""
    problems = []
    try:
        with tarfile.open(fileobj=cast(IO[bytes], call), mode="r|") as archive:
            for member in archive:
                try:
                    _unpack(archive, member, folders, attempt)
                except (InvalidSpec, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
                    problems.append(f"/{member.name} was not brought back: {error}".splitlines()[0])
    except tarfile.ReadError:
        pass  # no archive, or half of one: the exit code tells which
    while call.read():
        pass
    if call.code:
        problems.append(f"not all files were brought back: {call.stderr.decode(errors='replace').strip()[-1000:]}")
    return problems


def _place(name: str, folders: Sequence[Path], attempt: AttemptFolder) -> Path:
    path = Path(os.path.normpath(f"/{name.lstrip('/')}"))
    strays = [top for top in (path, *path.parents) if top.parent == attempt.path and attempt.is_stray(top)]
    for folder in (*folders, *strays):
        if path == folder:
            return path
        if path.is_relative_to(folder) and not (folder in strays and folder.is_symlink()):
            return inside(folder, str(path.parent.relative_to(folder)), "its folder") / path.name
    raise InvalidSpec("it is outside the task's folders")


def _unpack(archive: tarfile.TarFile, member: tarfile.TarInfo, folders: Sequence[Path], attempt: AttemptFolder) -> None:
    path = _place(member.name, folders, attempt)
    if member.isdir() or path in folders:
        if path not in folders and (path.is_symlink() or path.is_file()):
            path.unlink()
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # Never written in place: the old file may be a link, and is the better one if the connection breaks.
    new = path.with_name(".task-agent-incoming")
    new.unlink(missing_ok=True)
    try:
        if member.issym():
            new.symlink_to(member.linkname)
        elif member.islnk():
            os.link(_place(member.linkname, folders, attempt), new, follow_symlinks=False)
        elif member.isfile() and (contents := archive.extractfile(member)):
            with open(new, "xb") as file:
                shutil.copyfileobj(contents, file)
                file.flush()
                if path.is_file() and not path.is_symlink() and filecmp.cmp(new, path, shallow=False):
                    return
                os.fsync(file.fileno())  # the pod's copy is about to go
            new.chmod(member.mode & 0o777 | 0o600)
            os.utime(new, (member.mtime, member.mtime))
        else:
            return
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
