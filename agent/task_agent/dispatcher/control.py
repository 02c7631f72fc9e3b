"""The control socket: one handler for each request."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Union

import msgspec
import zmq

from task_agent.cache.eviction import prune, usage
from task_agent.code.snapshot_store import receive_snapshot
from task_agent.dispatcher import overview, submitting
from task_agent.dispatcher.core import Dispatcher
from task_agent.dispatcher.history import History
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.store import StoreFailed
from task_agent.ipc.sockets import MAX_MESSAGE_BYTES, control_socket, endpoint, new_socket
from task_agent.model import messages as m
from task_agent.model.errors import TaskAgentError
from task_agent.model.task import Snapshot

T = TypeVar("T")
LATER: Any = object()
LOG_HOLD_S = 1.0
log = logging.getLogger(__name__)
_decoder: msgspec.msgpack.Decoder[m.Request[Any]] = msgspec.msgpack.Decoder(Union[tuple(m.Request.__subclasses__())])  # noqa: UP007


@dataclass
class Held:
    """A reply that is not ready. `answer` is asked after every turn of the loop, and gives LATER until it is."""

    answer: Callable[[], Any]
    poll_since: float | None = None  # it waits for a file to grow, which wakes nobody


class Control:
    def __init__(self, dispatcher: Dispatcher, janitor: Janitor) -> None:
        self._dispatcher = dispatcher
        self._janitor = janitor
        self._store, self._ledger = dispatcher.store, dispatcher.ledger
        self._history = History(dispatcher.paths, self._store, partial(overview.why_queued, dispatcher))
        self._held: dict[tuple[bytes, bytes], Held] = {}
        self._socket = new_socket(zmq.ROUTER)
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.bind(endpoint(control_socket(dispatcher.paths)))
        control_socket(dispatcher.paths).chmod(0o666)  # its folder's mode decides who gets this far
        dispatcher.loop.on_message(self._socket, self._receive)

    def answer_held(self) -> float:
        """Replies to what has become ready, and returns the seconds until it needs calling again."""
        for caller, held in list(self._held.items()):
            self._respond(caller, held.answer)
        ages = [time.monotonic() - held.poll_since for held in self._held.values() if held.poll_since]
        return min(max(min(ages) / 10, 0.004), 0.1) if ages else 60.0

    def _receive(self, frames: list[bytes]) -> None:
        if len(frames) == 4:
            self._respond((frames[0], frames[2]), lambda: self._handle(_decode(frames[1], frames[3])))

    def _respond(self, caller: tuple[bytes, bytes], answer: Callable[[], Any]) -> None:
        try:
            kind, reply = b"ok", answer()
        except TaskAgentError as error:
            kind, reply = b"error", (error.message, error.hint)
        except OSError as error:
            kind, reply = b"error", (f"the daemon failed: {error}", "`task-agent doctor` checks disk and permissions")
        except Exception as error:
            log.exception("a request failed")
            kind, reply = b"error", (f"the daemon failed: {error!r}", "this is a bug; its log has the traceback")
        if isinstance(reply, Held):
            self._held[caller] = reply
        elif reply is not LATER:
            self._held.pop(caller, None)
            self._socket.send_multipart([caller[0], m.PROTOCOL, caller[1], kind, msgspec.msgpack.encode(reply)])

    def _handle(self, request: m.Request[Any]) -> Any:
        dispatcher = self._dispatcher
        match request:
            case m.Submit():
                return self._submit(request)
            case m.ReadLog(follow=True):
                return self._follow(request)
            case m.ListTasks() | m.ShowTask() | m.ReadLog():
                return self._history.answer(request)
            case m.WaitTasks():
                return self._wait(request.tasks)
            case m.Abort():
                self._ledger.abort(request.tasks, request.grace_s)
            case m.Retry():
                return self._once(request.token, int, lambda: self._ledger.retry(request.task))
            case m.Remove():
                try:
                    self._once(request.token, bool, lambda: self._remove(request.tasks))
                except StoreFailed:  # on a full disk, the files must go first to make room for the record of it
                    self._janitor.delete_files_of(request.tasks)
                    self._once(request.token, bool, lambda: self._remove(request.tasks))
                self._janitor.discard_removed(request.tasks)
            case m.GetStatus():
                return overview.status(dispatcher)
            case m.GetStatistics():
                return dispatcher.statistics
            case m.Reload():
                dispatcher.config.reload()
            case m.SetProfile():
                return dispatcher.config.set_profile(request.name, request.queues)
            case m.Drain():
                dispatcher.set_draining(request.draining)
                return Held(lambda: LATER if request.wait and self._ledger.live() else None)
            case m.Interrupt():
                stopping = dispatcher.interrupt()
                return Held(lambda: LATER if any(each.id in stopping for each in self._ledger.live()) else None)
            case m.ListCache():
                return self._after(lambda: usage(dispatcher.paths.cache), lambda entries: entries)
            case m.PruneCache():
                return self._after(lambda: prune(dispatcher.paths.cache, request.max_bytes), lambda freed: freed)
        return None

    def _once(self, token: str, kind: type[T], action: Callable[[], T]) -> T:
        """A client that lost its reply sends the request again, and must get the same one."""
        with self._store.transaction():
            if (reply := self._store.recall(f"request/{token}", kind)) is None:
                reply = action()
                self._store.remember(f"request/{token}", reply)
        return reply

    def _remove(self, tasks: tuple[str, ...]) -> bool:
        for task in dict.fromkeys(tasks):
            self._ledger.remove(task)
        return True

    def _after(self, work: Callable[[], T], then: Callable[[T], Any]) -> Held:
        done: list[Future[T]] = []
        self._dispatcher.loop.background(work, done.append)
        return Held(lambda: then(done[0].result()) if done else LATER)

    def _submit(self, request: m.Submit) -> Any:
        if repeated := self._store.recall(f"request/{request.token}", m.Submitted):
            return repeated
        queue, snapshot = submitting.check(self._dispatcher, request), request.spec.code
        specs = submitting.expand(request.spec, request.sweep)

        def accept(whole: bool = True) -> m.Submitted:
            if not whole:
                return m.Submitted(())
            add = partial(self._ledger.submit, specs, queue, request.after)
            return self._once(request.token, m.Submitted, lambda: m.Submitted(tuple(add())))

        if not isinstance(snapshot, Snapshot):
            return accept()
        self._janitor.spare(snapshot.store)
        receive = partial(receive_snapshot, self._dispatcher.paths, snapshot, request.packs, request.builds_on)
        return self._after(receive, accept) if request.packs else accept(receive())

    def _follow(self, request: m.ReadLog) -> Held:
        began = time.monotonic()

        def answer() -> Any:
            chunk = self._history.answer(request)
            news = chunk.data or chunk.done or chunk.activity != request.activity
            return chunk if news or time.monotonic() - began > LOG_HOLD_S else LATER

        return Held(answer, poll_since=began - request.quiet_s)

    def _wait(self, tasks: tuple[str, ...]) -> Held:
        pending = [self._store.task(task).id for task in tasks]

        def answer() -> Any:
            while pending and self._store.task(pending[-1]).state.ended:
                pending.pop()
            return LATER if pending else tuple(self._history.view(self._store.task(task)) for task in tasks)

        return Held(answer)


def _decode(protocol: bytes, body: bytes) -> m.Request[Any]:
    hint = "the command and the daemon are of different versions; restart the daemon, which leaves tasks running"
    if protocol != m.PROTOCOL:
        raise TaskAgentError(f"the daemon speaks protocol {m.PROTOCOL.decode()}", hint)
    try:
        return _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TaskAgentError(f"the daemon cannot read the request: {error}", hint) from error
