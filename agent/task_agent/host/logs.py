"""Reading an attempt's log. Every reader comes through here, so this is where secrets are masked."""

import json
import os
import subprocess
from collections.abc import Collection, Iterable
from contextlib import suppress

from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import append, write_whole
from task_agent.model.logs import Chunk, Cursor, Part
from task_agent.model.secrets import MIN_SECRET_LENGTH

MAX_CHUNK_BYTES = 1 << 20


def add_secrets(folder: AttemptFolder, secrets: Iterable[str]) -> None:
    """Masks these from now on. Call it before anything can print them."""
    # A key that spans lines is often printed with other line ends, or indented.
    forms = {form for secret in secrets for form in (secret, *(s for s in secret.splitlines() if len(s) >= 16))}
    if new := {form for form in forms if len(form) >= MIN_SECRET_LENGTH} - read_secrets(folder):
        append(folder.secrets, "".join(f"\n{json.dumps(secret)}" for secret in new).encode())


def read_secrets(folder: AttemptFolder) -> set[str]:
    secrets = set()
    with suppress(FileNotFoundError):
        for line in folder.secrets.read_text().splitlines():
            with suppress(ValueError):  # a write that failed half-way, and so was followed by no output
                secrets.add(json.loads(line))
    return secrets


def mask(data: bytes, secrets: Collection[bytes]) -> bytes:
    """Keeps the length, so that an offset means the same to every reader, before and after a restart."""
    masked = bytearray(data)
    for secret in secrets:
        at = data.find(secret)
        while at >= 0:
            masked[at : at + len(secret)] = b"*" * len(secret)
            at = data.find(secret, at + 1)
    return bytes(masked)


def _unsettled(data: bytes, secrets: Collection[bytes]) -> int:
    """How many of the last bytes could turn out to begin a secret."""
    sizes = (n for secret in secrets for n in range(1, len(secret)) if data.endswith(secret[:n]))
    return max(sizes, default=0)


def read_log(folder: AttemptFolder, cursor: Cursor, ended: bool, max_bytes: int = MAX_CHUNK_BYTES) -> Chunk:
    """The next bytes after `cursor`, or none if there are none yet. `ended` says that the attempt has."""
    part, offset = cursor.part, cursor.offset
    while True:
        # Looked at before reading: once a later part exists, this one no longer grows.
        whole = ended or any(folder.log(later).exists() for later in Part if later > part)
        data, offset = _read_part(folder, part, offset, whole, max_bytes)
        if data or not whole or part is Part.CLOSING:
            return Chunk(data, Cursor(cursor.attempt, part, offset), done=whole and not data)
        part, offset = Part(part + 1), 0


def _read_part(folder: AttemptFolder, part: Part, offset: int, whole: bool, max_bytes: int) -> tuple[bytes, int]:
    try:
        file = folder.log(part).open("rb")
    except FileNotFoundError:
        return b"", offset
    with file:
        size = os.fstat(file.fileno()).st_size
        if size <= offset:
            return b"", offset
        secrets = [os.fsencode(secret) for secret in read_secrets(folder)]
        margin = max(map(len, secrets), default=0)
        begin = max(0, offset - margin)
        window = os.pread(file.fileno(), min(size, offset + max_bytes + margin) - begin, begin)
    end = min(offset + max_bytes, begin + len(window) - (0 if whole else _unsettled(window, secrets)))
    # Looked at after reading: the gap is recorded before it is cut, so its zeros are never taken for output.
    if part is Part.TASK and (gap := _read_gap(folder)):
        first, last = max(0, gap[0] - margin), gap[1] + margin  # the margins hide a secret that the cut split
        if first <= offset < last:
            return f"\n[task-agent: {last - offset} bytes left out: the log is over max_log_size]\n".encode(), last
        if offset < first:
            end = min(end, first)
    data = mask(window, secrets)[offset - begin : max(offset, end) - begin]
    return data, offset + len(data)


def _read_gap(folder: AttemptFolder) -> list[int]:
    try:
        return [int(number) for number in folder.log_gap.read_text().split()]
    except FileNotFoundError:
        return []


def trim_log(folder: AttemptFolder, max_bytes: int) -> None:
    """Frees the middle of a log that is over its limit. The task keeps appending, and offsets stay as they are."""
    log = folder.log(Part.TASK)
    with suppress(FileNotFoundError):
        size = log.stat().st_size
        first, last = max_bytes // 2, size - max_bytes // 2
        if size > max_bytes and [first, last] != _read_gap(folder):
            write_whole(folder.log_gap, f"{first} {last}".encode())
            punch = ["fallocate", "--punch-hole", f"--offset={first}", f"--length={last - first}", str(log)]
            subprocess.run(punch, check=False)  # a file system without holes keeps the bytes; readers skip them
