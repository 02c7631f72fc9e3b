"""Unpacking the files that a task wrote on another machine into the same folders on this one."""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from task_agent.model.errors import InvalidSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.layout_migration import format_1_records
from task_agent.node.disk.durability import sync_file_system
from task_agent.node.disk.files import path_inside

if TYPE_CHECKING:
    import tarfile


def unpack_outputs(stream: IO[bytes], attempt: AttemptFolder) -> list[str]:
    """Unpack a tar stream into the task's tree, and write the files to disk.

    The stream is not trusted: nothing outside the tree is changed. Each file is replaced atomically.

    Args:
        stream: A tar archive whose names are the files' absolute paths. A missing or truncated archive is no error
            here, so check the exit code of the program that wrote it.
        attempt: The attempt's folders.

    Returns:
        A message for each file that was left out.
    """
    import tarfile  # slow to import, and most backends never get here

    problems, wrote = [], False
    with suppress(tarfile.ReadError), tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            wrote = True
            try:
                _extract(archive, member, attempt)
            except (InvalidSpec, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
                problems.append(f"/{member.name} was not brought back: {error}".splitlines()[0])
    if wrote:  # the remote copy is about to go; an fsync for each of many small files would take minutes
        sync_file_system(attempt.tree)
    return problems


def _destination(name: str, attempt: AttemptFolder) -> Path:
    path = Path(os.path.normpath(f"/{name.lstrip('/')}"))
    if attempt.tree not in path.parents or any(map(path.is_relative_to, format_1_records(attempt))):
        raise InvalidSpec("it is outside the task's folders")
    return path_inside(attempt.tree, str(path.parent.relative_to(attempt.tree)), "its folder") / path.name


def _extract(archive: "tarfile.TarFile", member: "tarfile.TarInfo", attempt: AttemptFolder) -> None:
    path = _destination(member.name, attempt)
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
            os.link(_destination(member.linkname, attempt), new, follow_symlinks=False)
        elif member.isfile():
            contents = archive.extractfile(member)
            assert contents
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
