"""The control socket: it decodes each request, finds out who sent it, runs its handler, and sends the reply."""

import logging
import sys
from collections.abc import Callable, Generator
from typing import Any, Union

import zmq
from msgspec import DecodeError, msgpack

from task_agent.dispatcher.coroutines import Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.requests.administration import AdministrationHandlers
from task_agent.dispatcher.requests.common import Caller
from task_agent.dispatcher.requests.submitting import SubmitHandlers
from task_agent.dispatcher.requests.task_changes import TaskChangeHandlers
from task_agent.dispatcher.requests.task_queries import TaskQueryHandlers
from task_agent.dispatcher.store import StoreDamaged
from task_agent.model.errors import TaskAgentError
from task_agent.protocol import messages as m
from task_agent.protocol.errors import error_code
from task_agent.protocol.sockets import Binding, control_socket, new_socket

log = logging.getLogger(__name__)
_decoder: msgpack.Decoder[m.Request[Any]] = msgpack.Decoder(Union[tuple(m.Request.__subclasses__())])  # noqa: UP007


class RequestServer:
    """Binds the control socket, and serves it from the dispatcher's loop."""

    def __init__(self, dispatcher: Dispatcher, janitor: Janitor) -> None:
        self._dispatcher = dispatcher
        submits, changes = SubmitHandlers(dispatcher, janitor), TaskChangeHandlers(dispatcher, janitor)
        queries, administration = TaskQueryHandlers(dispatcher), AdministrationHandlers(dispatcher)
        self.handlers: dict[type, Callable[[Any, Caller], Any]] = {
            m.Submit: submits.submit,
            m.UploadChunk: submits.upload_chunk,
            m.ListTasks: queries.list_tasks,
            m.ShowTask: queries.show,
            m.ReadLog: queries.read_log,
            m.WaitTasks: queries.wait,
            m.Abort: changes.abort,
            m.Retry: changes.retry,
            m.Remove: changes.remove,
            m.GetStatus: administration.status,
            m.GetStatistics: administration.statistics,
            m.FindDeletedTasks: administration.find_deleted_tasks,
            m.Reload: administration.reload,
            m.SetProfile: administration.set_profile,
            m.Drain: administration.drain,
            m.Interrupt: administration.interrupt,
            m.ListCache: administration.list_cache,
            m.PruneCache: administration.prune_cache,
        }
        self._socket = new_socket(zmq.ROUTER)
        self._socket.maxmsgsize = m.MAX_MESSAGE_BYTES
        # The mode of its folder decides who can connect.
        binding = Binding(self._socket.bind, control_socket(dispatcher.paths), mode=0o666)
        dispatcher.loop.every(2, binding.restore)
        dispatcher.loop.on_frames(self._socket, self._receive)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        if len(frames) == 4:  # anything else has no id to reply to
            self._dispatcher.coroutines.start(self._respond(*frames))

    def _respond(self, sender: zmq.Frame, protocol: zmq.Frame, id: zmq.Frame, body: zmq.Frame) -> Coroutine[None]:
        try:
            status, reply = m.OK, (yield from self._handle(_decode(protocol.bytes, body.bytes), _caller_of(body)))
        except Exception as raised:
            error = _for_client(raised)
            status, reply = error_code(error), (error.message, error.hint)
        self._socket.send_multipart([sender.bytes, m.PROTOCOL, id.bytes, status, msgpack.encode(reply)])

    def _handle(self, request: m.Request[Any], caller: Caller) -> Coroutine[Any]:
        """Run the request's handler. If it meets damage, repair that and start over: every request can be repeated."""
        has_restored_modes = False
        while True:
            try:
                result = self.handlers[type(request)](request, caller)
                return (yield from result) if isinstance(result, Generator) else result
            except PermissionError:  # a task may just have closed one of the daemon's folders
                if has_restored_modes:
                    raise
                self._dispatcher.folder_modes.restore()
                has_restored_modes = True
            except StoreDamaged:
                if not self._dispatcher.recovery.repair():
                    raise


def _caller_of(frame: zmq.Frame) -> Caller:
    # libzmq has this from the kernel (SO_PEERCRED), as "localhost:UID:GID:PID".
    uid, gid, pid = map(int, str(frame.get("Peer-Address")).split(":")[-3:])
    return Caller(uid, gid, pid)


def _decode(protocol: bytes, body: bytes) -> m.Request[Any]:
    if protocol.isdigit() and int(protocol) < int(m.PROTOCOL):
        # A restart would not help: the older version cannot open this one's database.
        hint = f"upgrade it, or use the task-agent that is installed in {sys.prefix}"
        raise TaskAgentError("this command is older than the daemon", hint)
    hint = "the command and the daemon are of different versions; restart the daemon, which leaves tasks running"
    if protocol != m.PROTOCOL:
        raise TaskAgentError(f"the daemon speaks protocol {m.PROTOCOL.decode()}", hint)
    try:
        return _decoder.decode(body)
    except (DecodeError, UnicodeDecodeError) as error:
        raise TaskAgentError(f"the daemon cannot read the request: {error}", hint) from error


def _for_client(error: Exception) -> TaskAgentError:
    """Return the error to send for one that a handler raised, and log it if it is a bug."""
    if isinstance(error, TaskAgentError):
        return error
    if isinstance(error, OSError):
        return TaskAgentError(f"the daemon failed: {error}", "`task-agent doctor` checks disk and permissions")
    log.error("a request failed", exc_info=error)
    return TaskAgentError(f"the daemon failed: {error!r}", "this is a bug; its log has the traceback")
