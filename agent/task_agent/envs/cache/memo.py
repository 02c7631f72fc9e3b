"""Cache keys, and small cached answers that took a process to find out. Any answer may be deleted at any time."""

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


def cache_key(*inputs: object) -> str:
    """Return a short digest of the inputs, which can be a file's name.

    Another release of the agent may build things differently, so it gives other keys.

    Args:
        inputs: Anything that msgspec can encode as JSON. The order of a dict or a set does not count.
    """
    return hashlib.sha256(msgspec.json.encode([__version__, inputs], order="sorted")).hexdigest()[:24]


def memoize(setup: Setup, key: str, kind: type[T], find: Callable[[], T], is_valid: Callable[[T], bool] = bool) -> T:
    """Return the answer that is cached under `key`, or else call `find` and cache its answer for all workers.

    Of the tasks that ask at once, one finds the answer and the others wait for it.

    Args:
        setup: The attempt's setup.
        key: The `cache_key` of all that the answer depends on.
        kind: The answer's type, which msgspec must be able to decode.
        find: Finds the answer. If it raises, nothing is cached.
        is_valid: Says whether a cached answer can still be used.
    """
    path = setup.paths.cache / "notes" / key

    def load() -> T | None:
        """Return the cached answer, or None if it is missing, damaged or no longer valid."""
        with suppress(OSError, msgspec.DecodeError):
            checksum, _, text = path.read_bytes().partition(b"\n")
            if checksum == b"%d" % zlib.crc32(text):
                answer = msgspec.json.decode(text, type=kind)
                return answer if is_valid(answer) else None
        return None

    answer = load()
    if answer is not None:
        return answer
    with setup.lock(path.with_suffix(".lock"), "another task, which is finding out the same"):
        answer = load()
        if answer is None:
            answer = find()
            text = msgspec.json.encode(answer)
            write_atomically(path, b"%d\n%s" % (zlib.crc32(text), text), durable=False)
    return answer
