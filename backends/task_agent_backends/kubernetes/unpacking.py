"""Putting what a task wrote in its pod into the same folders here."""

import filecmp
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from task_agent.backend import InvalidSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.layout_migration import format_1_records
from task_agent.node.disk.durability import sync_file_system
from task_agent.node.disk.files import path_inside
from task_agent_backends.kubernetes.api import Exec


def unpack(call: Exec, attempt: AttemptFolder) -> list[str]:
    """Reads the output of pod.sh's `collect`, and returns what went wrong. The pod is not trusted."""
    problems, wrote = [], False
    # No archive, or half of one: the call's exit code tells which.
    with suppress(tarfile.ReadError), tarfile.open(fileobj=cast(IO[bytes], call), mode="r|") as archive:
        for member in archive:
            wrote = True
            try:
                _put(archive, member, attempt)
            except (InvalidSpec, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
                problems.append(f"/{member.name} was not brought back: {error}".splitlines()[0])
    if wrote:  # the pod's copy is about to go; an fsync for each of many small files would take minutes
        sync_file_system(attempt.tree)
    return problems


def _place(name: str, attempt: AttemptFolder) -> Path:
    path = Path(os.path.normpath(f"/{name.lstrip('/')}"))
    if attempt.tree not in path.parents or any(map(path.is_relative_to, format_1_records(attempt))):
        raise InvalidSpec("it is outside the task's folders")
    return path_inside(attempt.tree, str(path.parent.relative_to(attempt.tree)), "its folder") / path.name


def _put(archive: tarfile.TarFile, member: tarfile.TarInfo, attempt: AttemptFolder) -> None:
    path = _place(member.name, attempt)
    if member.isdir():
        if path.is_symlink() or path.is_file():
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
            os.link(_place(member.linkname, attempt), new, follow_symlinks=False)
        elif member.isfile() and (contents := archive.extractfile(member)):
            with open(new, "xb") as file:
                shutil.copyfileobj(contents, file)
                file.flush()
                if path.is_file() and not path.is_symlink():
                    if filecmp.cmp(new, path, shallow=False):
                        return
                    os.fsync(file.fileno())  # or a power loss could leave neither of them
            new.chmod(member.mode & 0o777 | 0o600)
            os.utime(new, (member.mtime, member.mtime))
        else:
            return
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
