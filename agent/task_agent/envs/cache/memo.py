"""Small answers that took a process to find out. Any of them may be deleted at any time."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from task_agent import __version__
from task_agent.backend.setup import Setup
from task_agent.node.disk.files import write_atomically

T = TypeVar("T")


def cache_key(*facts: object) -> str:
    """For plain data. Another release of the agent may build things differently, so it has other keys."""
    return hashlib.sha256(msgspec.json.encode([__version__, facts], order="sorted")).hexdigest()[:24]


def memoize(setup: Setup, key: str, kind: type[T], find: Callable[[], T], holds: Callable[[T], bool] = bool) -> T:
    """Of the tasks that ask at once, one finds the answer and the others wait for it."""
    path = setup.paths.cache / "notes" / key

    def noted() -> T | None:
        with suppress(OSError, msgspec.DecodeError):
            checksum, _, text = path.read_bytes().partition(b"\n")
            if checksum != b"%d" % zlib.crc32(text):
                return None
            answer = msgspec.json.decode(text, type=kind)
            return answer if holds(answer) else None
        return None

    if (answer := noted()) is None:
        with setup.lock(path.with_suffix(".lock"), "another task, which is finding out the same"):
            if (answer := noted()) is None:
                answer = find()
                text = msgspec.json.encode(answer)
                write_atomically(path, b"%d\n%s" % (zlib.crc32(text), text), durable=False)
    return answer
