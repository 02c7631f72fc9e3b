"""Putting what a task wrote in its pod into the same folders here."""

import filecmp
import os
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from task_agent.backend import InvalidSpec
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import inside
from task_agent_backends.kubernetes.api import Exec


def unpack(call: Exec, folders: Sequence[Path], attempt: AttemptFolder) -> list[str]:
    """Reads the output of pod.sh's `collect`, and returns what went wrong. The pod is not trusted."""
    problems, wrote = [], False
    # No archive, or half of one: the call's exit code tells which.
    with suppress(tarfile.ReadError), tarfile.open(fileobj=cast(IO[bytes], call), mode="r|") as archive:
        for member in archive:
            wrote |= member.isfile()
            try:
                _put(archive, member, folders, attempt)
            except (InvalidSpec, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
                problems.append(f"/{member.name} was not brought back: {error}".splitlines()[0])
    if wrote:  # the pod's copy is about to go; an fsync for each of many small files would take minutes
        subprocess.run(["sync", "-f", attempt.path], check=False)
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


def _put(archive: tarfile.TarFile, member: tarfile.TarInfo, folders: Sequence[Path], attempt: AttemptFolder) -> None:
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
