"""The control socket: one handler for each request."""

import logging
import time
from functools import partial
from typing import Any, NamedTuple, Union

import msgspec
import zmq
from msgspec.structs import replace

from task_agent.dispatcher.coroutines import CHUNK, IDLE, Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.requests import bulk, overview, submitting
from task_agent.dispatcher.requests.deleted_tasks import DeletedTaskSurvey
from task_agent.dispatcher.requests.history import History, in_order
from task_agent.dispatcher.store import StoreDamaged
from task_agent.model.errors import TaskAgentError
from task_agent.model.logs import Chunk
from task_agent.model.views import TaskView
from task_agent.node.cache.eviction import prune, usage
from task_agent.protocol import messages as m
from task_agent.protocol.errors import error_code
from task_agent.protocol.sockets import Binding, control_socket, new_socket

LOG_HOLD_S = 1.0
log = logging.getLogger(__name__)
_decoder: msgspec.msgpack.Decoder[m.Request[Any]] = msgspec.msgpack.Decoder(Union[tuple(m.Request.__subclasses__())])  # noqa: UP007


class Caller(NamedTuple):
    address: bytes
    request_id: bytes
    uid: int


class Control:
    def __init__(self, dispatcher: Dispatcher, janitor: Janitor) -> None:
        self._dispatcher = dispatcher
        self._janitor = janitor
        self._store, self._lifecycle = dispatcher.store, dispatcher.lifecycle
        why_queued, why_stalled = partial(overview.why_queued, dispatcher), partial(overview.why_stalled, dispatcher)
        self._history = History(dispatcher.paths, self._store, why_queued, why_stalled)
        self._deleted = DeletedTaskSurvey(dispatcher)
        self._socket = new_socket(zmq.ROUTER)
        self._socket.maxmsgsize = m.MAX_MESSAGE_BYTES
        # Its folder's mode decides who gets this far.
        binding = Binding(self._socket.bind, control_socket(dispatcher.paths), mode=0o666)
        dispatcher.loop.every(2, binding.restore)
        dispatcher.loop.on_frames(self._socket, self._receive)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if len(frames) == 4:
            address, protocol, request_id, body = frames
            # libzmq has this from the kernel, as "localhost:UID:GID:PID".
            uid = int(str(body.get("Peer-Address")).split(":")[-3])
            self._dispatcher.coroutines.start(
                self._respond(Caller(address.bytes, request_id.bytes, uid), protocol.bytes, body.bytes)
            )

    def _respond(self, caller: Caller, protocol: bytes, body: bytes) -> Coroutine[None]:
        try:
            kind, reply = b"ok", (yield from self._handle_despite_damage(_decode(protocol, body), caller))
        except TaskAgentError as error:
            kind, reply = error_code(error), (error.message, error.hint)
        except OSError as error:
            kind, reply = b"error", (f"the daemon failed: {error}", "`task-agent doctor` checks disk and permissions")
        except Exception as error:
            log.exception("a request failed")
            kind, reply = b"error", (f"the daemon failed: {error!r}", "this is a bug; its log has the traceback")
        self._socket.send_multipart(
            [caller.address, m.PROTOCOL, caller.request_id, kind, msgspec.msgpack.encode(reply)]
        )

    def _handle_despite_damage(self, request: m.Request[Any], caller: Caller) -> Coroutine[Any]:
        """Every request is safe to repeat, so one that meets damage begins again after the repair."""
        has_reopened = False
        while True:
            try:
                return (yield from self._handle(request, caller))
            except PermissionError:  # some task may just have closed one of our folders
                if has_reopened:
                    raise
                self._dispatcher.folder_modes.restore()
                has_reopened = True
            except StoreDamaged:
                if not self._dispatcher.recovery.repair():
                    raise

    def _handle(self, request: m.Request[Any], caller: Caller) -> Coroutine[Any]:
        dispatcher = self._dispatcher
        match request:
            case m.Submit():
                return (yield from submitting.submit(dispatcher, self._janitor, request, caller.uid))
            case m.ReadLog(follow=True):
                return (yield from self._follow(request))
            case m.ListTasks():
                return (yield from self._list(request))
            case m.ShowTask() | m.ReadLog():
                return self._history.answer(request)
            case m.WaitTasks():
                return (yield from bulk.wait(self._store, self._history, request.tasks))
            case m.Abort():
                yield from bulk.abort(dispatcher, request)
            case m.Retry():
                return self._retry(request)
            case m.Remove():
                yield from bulk.remove(dispatcher, self._janitor, request)
            case m.GetStatus():
                return replace(overview.status(dispatcher), deleted=self._deleted.last_result())
            case m.FindDeletedTasks():
                return (yield from self._deleted.survey())
            case m.GetStatistics():
                return dispatcher.progress.statistics
            case m.Reload():
                return dispatcher.queues.reload()
            case m.SetProfile():
                return dispatcher.config.set_profile(request.name, request.queues)
            case m.Drain():
                dispatcher.gate.set_draining(request.draining)
                while request.wait and self._store.live_attempts():
                    yield IDLE
            case m.Interrupt():
                stopping = dispatcher.gate.shut_down()
                while any(each.id in stopping for each in self._store.live_attempts()):
                    yield IDLE
            case m.ListCache():
                return (yield from dispatcher.coroutines.on_thread(lambda: usage(dispatcher.paths.cache)))
            case m.PruneCache():
                return (
                    yield from dispatcher.coroutines.on_thread(lambda: prune(dispatcher.paths.cache, request.max_bytes))
                )
        return None

    def _retry(self, request: m.Retry) -> int:
        """A client that lost its reply sends the request again, and must get the same one."""
        with self._store.transaction():
            if (number := self._store.recall(f"request/{request.token}", int)) is None:
                number = self._lifecycle.retry(request.task)
                self._store.remember(f"request/{request.token}", number)
        return number

    def _list(self, request: m.ListTasks) -> Coroutine[list[TaskView]]:
        views: dict[int, TaskView] = {}
        for page in self._history.pages(request):
            views.update(page)
            if len(page) == CHUNK:
                yield 0
        return in_order(views)

    def _follow(self, request: m.ReadLog) -> Coroutine[Chunk]:
        began = time.monotonic()
        while True:
            chunk: Chunk = self._history.answer(request)
            held_s = time.monotonic() - began
            if chunk.data or chunk.done or chunk.activity != request.activity or held_s > LOG_HOLD_S:
                return chunk
            # A file that grows wakes nobody. The longer it has been quiet, the less often it is looked at.
            yield min(max((held_s + request.quiet_s) / 10, 0.004), 0.1)


def _decode(protocol: bytes, body: bytes) -> m.Request[Any]:
    hint = "the command and the daemon are of different versions; restart the daemon, which leaves tasks running"
    if protocol != m.PROTOCOL:
        raise TaskAgentError(f"the daemon speaks protocol {m.PROTOCOL.decode()}", hint)
    try:
        return _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TaskAgentError(f"the daemon cannot read the request: {error}", hint) from error
