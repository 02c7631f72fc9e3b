"""Generator-based coroutines, for work that waits or that is too long for one turn of the loop.

A coroutine runs on the dispatcher's thread. It yields between transactions, never within one. It is resumed after the
next event of any kind, and at the latest after the number of seconds that it yields: 0 if it has more to do now, and
IDLE if only an event can change anything.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from task_agent.protocol.loop import Loop

T = TypeVar("T")
Coroutine = Generator[float, None, T]
IDLE = 60.0
CHUNK = 1000  # tasks that are read or written in one step


class Coroutines:
    """The coroutines that are running."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._running: dict[object, Coroutine[object]] = {}

    def start(self, coroutine: Coroutine[object], name: str | None = None) -> None:
        """Run the coroutine from the next step on, unless another of this name is still running."""
        self._running.setdefault(name or coroutine, coroutine)

    def step(self) -> float:
        """Resume each coroutine once, and return the seconds until any needs to be resumed again."""
        waits = [IDLE]

        def resume(key: object) -> None:
            coroutine = self._running.pop(key)  # one that raises is thus dropped
            wait_s = next(coroutine, None)
            if wait_s is not None:
                self._running[key] = coroutine
                waits.append(wait_s)

        for key in list(self._running):
            self._loop.run_guarded(resume, key)
        return min(waits)

    def on_thread(self, work: Callable[[], T]) -> Coroutine[T]:
        """Run blocking work on a thread of its own, and return its result."""
        done: list[Future[T]] = []
        self._loop.background(work, done.append)
        while not done:
            yield IDLE
        return done[0].result()


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def in_chunks(items: Sequence[T], handle: Callable[[Sequence[T]], object]) -> Coroutine[None]:
    """Call `handle` for each chunk of the items, and yield between chunks."""
    for index, chunk in enumerate(chunks(items)):
        if index:
            yield 0
        handle(chunk)
