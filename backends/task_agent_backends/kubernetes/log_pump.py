"""Copies the logs of any number of pods on one thread, which ends when there are none."""

import select
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from task_agent.backend import BackendUnavailable
from task_agent_backends.kubernetes.remote import Call

_FRAMES_A_TURN = 64


@dataclass(eq=False)
class Stream:
    """A call of pod.sh's `follow`. The pod's log goes into `log`, from `start` on."""

    log: Path
    start: int
    position: int
    result: Future[bytes] = field(default_factory=Future)  # of that stage, once its log is whole; cancel it to hang up

    def copy(self, call: Call) -> bool:
        """Returns whether there may be more to read at once."""
        pieces: list[bytes] = []
        try:
            while call.code is None and len(pieces) < _FRAMES_A_TURN:
                pieces.append(call.receive())
        except BlockingIOError:
            return False
        finally:
            # Not appended: should two readers overlap, they write the same bytes to the same place.
            if data := b"".join(pieces):
                with open(self.log, "r+b") as file:
                    file.seek(self.position)
                    self.position += file.write(data)
        if call.code is not None:
            size, _, result = call.stderr.partition(b"\n")
            if call.code or not size.strip().isdigit() or self.position - self.start < int(size):
                raise BackendUnavailable("the pod's log broke off")
            self.result.set_result(result)
        return True


class LogPump:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readable: select.epoll | None = None
        self._streams: dict[Stream, tuple[int, Call]] = {}

    def add(self, stream: Stream, call: Call) -> None:
        call.socket.settimeout(0)
        with self._lock:
            if not self._readable:
                self._readable = select.epoll()
                threading.Thread(target=self._pump, args=(self._readable,), daemon=True).start()
            self._streams[stream] = (call.socket.fileno(), call)
            self._readable.register(call.socket, select.EPOLLIN)  # closing it takes it out again

    def _pump(self, readable: select.epoll) -> None:
        busy: set[Stream] = set()  # TLS may hold more of these than their sockets show
        while True:
            ready = {descriptor for descriptor, _ in readable.poll(0 if busy else 1)}
            with self._lock:
                if not (streams := list(self._streams.items())):
                    self._readable = None
                    return readable.close()
            busy, were_busy = set(), busy
            for stream, (descriptor, call) in streams:
                try:
                    if (descriptor in ready or stream in were_busy) and not stream.result.done() and stream.copy(call):
                        busy.add(stream)
                except Exception as error:  # it belongs to that attempt; the other logs go on
                    fail(stream, error)
                if stream.result.done():
                    with self._lock:
                        call.close()
                        del self._streams[stream]


def fail(stream: Stream, error: BaseException) -> None:
    with suppress(InvalidStateError):  # it was cancelled meanwhile
        stream.result.set_exception(error)
