"""Reading an attempt's log. Every reader comes through here, so this is where secrets are masked."""

import os
import re
from contextlib import suppress

from task_agent.model.logs import Chunk, Cursor, Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.logs.masking import Masker, masker_for
from task_agent.node.logs.secret_list import stored_secrets
from task_agent.node.logs.trimming import read_gap

MAX_CHUNK_BYTES = 1 << 20
_MIN_ZEROS = 32  # fewer NUL bytes in a row are the task's own, as from `find -print0`
_ZEROS = re.compile(bytes(_MIN_ZEROS) + b"\0*")


def read_log(
    folder: AttemptFolder, cursor: Cursor, ended: bool, max_bytes: int = MAX_CHUNK_BYTES, keep_zeros: bool = False
) -> Chunk:
    """Return the next bytes after `cursor`, or none if there are none yet. Set `ended` if the attempt has ended.

    A power cut leaves NUL bytes where output had not reached the disk, and a notice takes their place. Set
    `keep_zeros` if there was no such cut, so that binary output arrives as it was written.
    """
    part, offset = cursor.part, cursor.offset
    while True:
        # Checked before reading: once a later part exists, this one no longer grows.
        complete = ended or any(folder.log(later).exists() for later in Part if later > part)
        data, offset = _read_part(folder, part, offset, complete, max_bytes, keep_zeros)
        if data or not complete or part is Part.CLOSING:
            return Chunk(data, Cursor(cursor.attempt, part, offset), done=complete and not data)
        part, offset = Part(part + 1), 0


def _read_part(
    folder: AttemptFolder, part: Part, offset: int, complete: bool, max_bytes: int, keep_zeros: bool
) -> tuple[bytes, int]:
    """Return masked bytes from `offset` on, or a notice in place of missing ones, and the offset that follows.

    Unless the part is `complete`, bytes at its end that may begin a secret are held back.
    """
    try:
        file = folder.log(part).open("rb")
    except FileNotFoundError:
        return b"", offset
    with file:
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size
        if size <= offset:
            return b"", offset
        secrets = stored_secrets(folder)
        if secrets is None:
            why = f"they may hold secrets, and the list of those is damaged: {folder.secrets}"
            return _omission_notice(offset, size, why)
        if not folder.log(part).exists():  # removed or moved just now, and its secrets with it
            return b"", offset
        masker = masker_for(frozenset(secrets))
        margin = masker.max_secret_bytes + _MIN_ZEROS
        begin = max(0, offset - margin)
        window = os.pread(descriptor, min(size, offset + max_bytes + margin) - begin, begin)
        masked = masker.mask(window)
        end = min(offset + max_bytes, begin + len(window) - (0 if complete else masker.partial_at_end(window)))

        # Checked after reading: the gap is recorded before it is cut, so its zeros are never taken for output.
        gap = read_gap(folder) if part is Part.TASK else None
        if gap:
            # Widened, since the cut may have split a secret.
            first, last = max(0, gap[0] - masker.max_secret_bytes), gap[1] + masker.max_secret_bytes
            if first <= offset < last:
                return _omission_notice(offset, last, "the log is over max_log_size")
            if offset < first:
                end = min(end, first)
        # A hole in the file is never the task's output. It is a gap whose record was lost.
        if not keep_zeros or os.lseek(descriptor, begin, os.SEEK_HOLE) < begin + len(window):
            for zeros in _ZEROS.finditer(window):
                _mask_edges(masked, window, *zeros.span(), masker)
                if begin + zeros.start() > offset:
                    end = min(end, begin + zeros.start())
                    break
                if begin + zeros.end() > offset:
                    why = "they read as NUL, as after a power cut or a cut for max_log_size"
                    return _omission_notice(offset, _end_of_zeros(descriptor, offset), why)
    data = bytes(masked[offset - begin : max(offset, end) - begin])
    return data, offset + len(data)


def _omission_notice(offset: int, next_offset: int, why: str) -> tuple[bytes, int]:
    return os.fsencode(f"\n[task-agent: {next_offset - offset} bytes left out: {why}]\n"), next_offset


def _mask_edges(masked: bytearray, window: bytes, first: int, last: int, masker: Masker) -> None:
    """Mask what is left of a secret on either side of the lost bytes `window[first:last]`."""
    before, after = masker.partial_at_end(window[:first]), masker.partial_at_start(window[last:])
    masked[first - before : first] = b"*" * before
    masked[last : last + after] = b"*" * after


def _end_of_zeros(descriptor: int, offset: int) -> int:
    """Return the offset of the next byte that is not NUL, or the end of the file."""
    while True:
        with suppress(OSError):  # only a hole follows
            offset = os.lseek(descriptor, offset, os.SEEK_DATA)
        block = os.pread(descriptor, MAX_CHUNK_BYTES, offset)
        rest = block.lstrip(b"\0")
        offset += len(block) - len(rest)
        if rest or not block:
            return offset
