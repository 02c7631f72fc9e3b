"""Small answers that took a process to find out. Any of them may be deleted at any time."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from task_agent import __version__
from task_agent.host.files import write_whole

T = TypeVar("T")


def key_of(*facts: object) -> str:
    """For plain data. Another release of the agent may build things differently, so it has other keys."""
    return hashlib.sha256(msgspec.json.encode([__version__, facts], order="sorted")).hexdigest()[:24]


def remembered(cache: Path, key: str, kind: type[T], find: Callable[[], T], holds: Callable[[T], bool] = bool) -> T:
    path = cache / "notes" / key
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if holds(answer := msgspec.json.decode(path.read_bytes(), type=kind)):
            return answer
    answer = find()
    path.parent.mkdir(exist_ok=True)
    write_whole(path, msgspec.json.encode(answer), durable=False)
    return answer
