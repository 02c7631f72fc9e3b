"""Receiving a snapshot's packs from a client, chunk by chunk."""

import errno
import shutil
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

from task_agent.code.snapshot_store import is_stored, receive_snapshot
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.task import Snapshot
from task_agent.model.units import format_size
from task_agent.node.paths import Paths
from task_agent.protocol.errors import UploadRequired
from task_agent.protocol.messages import MAX_CHUNK_BYTES, PackChunk


class Upload:
    """The packs of one submit. Every method may block on the disk, and only one may run at a time.

    The packs are kept in files that have no name, so a dispatcher that dies leaves nothing behind.
    """

    def __init__(self, paths: Paths, sizes: Sequence[int]) -> None:
        self._sizes, self._paths = sizes, paths
        self.last_used = 0.0  # the machine's uptime
        self._files: dict[int, IO[bytes]] = {}
        self._received = [0] * len(sizes)
        weakref.finalize(self, _close_all, self._files.values())

    def write(self, chunk: PackChunk) -> None:
        """Add a chunk. It may repeat an earlier one. Raises InvalidSpec if it leaves a gap or does not fit."""
        pack, end = chunk.pack, chunk.offset + len(chunk.data)
        fits = 0 <= pack < len(self._sizes) and 0 <= chunk.offset <= self._received[pack] and end <= self._sizes[pack]
        if not fits or len(chunk.data) > MAX_CHUNK_BYTES:
            raise InvalidSpec("a chunk of the snapshot is out of order or too large", "submit it again")
        try:
            if pack not in self._files:
                self._files[pack] = TemporaryFile(dir=self._paths.internal)  # noqa: SIM115
            file = self._files[pack]
            file.seek(chunk.offset)
            file.write(chunk.data)
            file.flush()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _no_space_error("the daemon's disk is full") from error
            raise
        self._received[pack] = max(self._received[pack], end)

    def finish(self, snapshot: Snapshot, base: Snapshot | None, last_chunks: Sequence[PackChunk]) -> None:
        """Put the snapshot into its store, durably, and free the packs.

        Raises:
            UploadRequired: More chunks are needed, and there is space for them.
            SnapshotBaseMissing: The store lacks `base`.
        """
        for chunk in last_chunks:
            self.write(chunk)
        if self._received == list(self._sizes):
            packs = [file for _, file in sorted(self._files.items())]
            for file in packs:
                file.seek(0)
            receive_snapshot(self._paths, snapshot, packs, base)
        elif not is_stored(self._paths, snapshot, base):
            self._check_space()
            raise UploadRequired("the daemon needs the snapshot's packs")
        self.close()

    def close(self) -> None:
        """Free the packs."""
        _close_all(self._files.values())

    def _check_space(self) -> None:
        needed = 2 * sum(self._sizes) - sum(self._received)  # git copies the packs into the store
        free = shutil.disk_usage(self._paths.internal).free
        if needed > free:
            raise _no_space_error(f"it needs {format_size(needed)}, and {format_size(free)} is free")


def _no_space_error(problem: str) -> TaskAgentError:
    hint = "pass data with --link PATH, or free space with `task-agent rm ID` and `task-agent cache prune`"
    return TaskAgentError(f"the snapshot cannot be stored: {problem}", hint)


def _close_all(files: Iterable[IO[bytes]]) -> None:
    for file in files:
        with suppress(OSError):  # closing tries again to write what a full disk refused
            file.close()
