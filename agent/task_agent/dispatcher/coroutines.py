"""Work that is too long for one turn of the loop, or that waits for something.

A job is a generator that runs on the dispatcher's thread. It yields between transactions, never within one, and what it
yields is the longest that it may be left alone: 0 if it has more to do, IDLE if only a message can change anything.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from task_agent.protocol.loop import Loop

T = TypeVar("T")
Job = Generator[float, None, T]
IDLE = 60.0
CHUNK = 1000  # tasks that are read or written in one step


class Jobs:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._running: dict[object, Job[None]] = {}

    def start(self, job: Job[None], name: str = "") -> None:
        """Does nothing while another job of this name is under way."""
        self._running.setdefault(name or job, job)

    def step(self) -> float:
        """Gives each job one step, and returns the seconds until any needs another."""
        waits = [IDLE]

        def advance(key: object) -> None:
            job = self._running.pop(key)
            if (wait_s := next(job, None)) is not None:
                self._running[key] = job
                waits.append(wait_s)

        for key in list(self._running):
            self._loop.guarded(advance, key)
        return min(waits)

    def on_thread(self, work: Callable[[], T]) -> Job[T]:
        """Waits for work that may block."""
        done: list[Future[T]] = []
        self._loop.background(work, done.append)
        while not done:
            yield IDLE
        return done[0].result()


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def in_chunks(items: Sequence[T], handle: Callable[[Sequence[T]], object]) -> Job[None]:
    """Lets the loop turn between chunks. A single chunk takes no turn."""
    for index, chunk in enumerate(chunks(items)):
        if index:
            yield 0
        handle(chunk)
