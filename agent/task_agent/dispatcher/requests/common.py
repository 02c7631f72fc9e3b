"""What several request handlers need."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

from task_agent.dispatcher.coroutines import IDLE, Coroutine, in_chunks
from task_agent.dispatcher.store import Store, TaskRow

T = TypeVar("T")


class Caller(NamedTuple):
    """The process that sent a request, as the kernel reports it. Nothing in a message can change this."""

    uid: int
    gid: int
    pid: int


class Locks:
    """Runs coroutines that have the same key one after the other."""

    def __init__(self) -> None:
        self._held: set[Hashable] = set()

    def run(self, key: Hashable, coroutine: Coroutine[T]) -> Coroutine[T]:
        while key in self._held:
            yield IDLE
        self._held.add(key)
        try:
            return (yield from coroutine)
        finally:
            self._held.remove(key)


def reply_key(token: str) -> str:
    """Return the key under which the store remembers a request's result, for a client that repeats the request."""
    return f"request/{token}"


def look_up(store: Store, ids: Sequence[str], missing_ok: bool = False) -> Coroutine[list[TaskRow]]:
    """Return the task for each id or prefix, in the same order. Raises NoSuchTask unless `missing_ok` is set."""
    rows: list[TaskRow] = []
    yield from in_chunks(ids, lambda chunk: rows.extend(store.named(chunk, missing_ok)))
    return rows
