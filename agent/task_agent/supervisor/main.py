"""The supervisor: circus, with the dispatcher as its first child. The dispatcher asks it for the workers."""

import asyncio
import logging
import os
import signal
import time
import warnings
from contextlib import suppress

from circus.exc import ConflictError
from setproctitle import getproctitle
from tornado.ioloop import IOLoop

from task_agent.client.daemon import require_daemon_control
from task_agent.config.loading import load_settings
from task_agent.dispatcher.recovery.state_folder import repair_state_folder
from task_agent.dispatcher.store.files import DatabaseFiles
from task_agent.model.errors import TaskAgentError
from task_agent.node.paths import Paths
from task_agent.protocol import restarts
from task_agent.protocol.sockets import Binding, circus_socket, endpoint, supervisor_pid
from task_agent.supervisor.children import take_name
from task_agent.supervisor.forking import ForkingArbiter
from task_agent.supervisor.pid_lock import PidLock

CHECK_DELAY_S = 0.5
REVIVE_S = 3.0
GUARD_S = 2.0


def run_supervisor(paths: Paths) -> None:
    """Runs in the foreground until SIGTERM or SIGINT. Tasks keep running after it."""
    take_name("supervisor")
    require_daemon_control(paths)
    _log_deprecation_warnings()
    repair_state_folder(paths)
    # What would keep the dispatcher from starting is reported here, where somebody is looking. The lock comes after,
    # since clients wait for a daemon that holds it.
    if supervisor_pid(paths) is None:
        load_settings(paths.config)  # this also imports the queues' plugins, once for all children
        DatabaseFiles(paths).refuse_newer_format()
        restarts.forget(paths)
    lock = PidLock(paths)
    if not lock.take():
        problem = f"a daemon is already running on {paths.state} (pid {supervisor_pid(paths)})"
        raise TaskAgentError(problem, "`task-agent reload` applies changes; `task-agent daemon --stop` ends it")
    os.environ.update(paths.environment())
    os.chdir("/")
    _run_circus(paths, lock)
    lock.clear()


def _log_deprecation_warnings() -> None:
    """Have the daemon's log show, once, each deprecated call that the agent's own code makes. Children inherit this."""
    warnings.filterwarnings("default", category=DeprecationWarning, module="task_agent")
    # The supervisor's only other threads are ZeroMQ's, and a child makes a ZeroMQ context of its own.
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded, use of fork\(\)", DeprecationWarning)


def _run_circus(paths: Paths, lock: PidLock) -> None:
    logging.getLogger("circus").setLevel(logging.ERROR)
    # While circus stops, its own periodic check is refused, and tornado would log that as a crash.
    logging.getLogger("tornado.application").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], ConflictError))
    )
    asyncio.set_event_loop(asyncio.new_event_loop())
    # tornado times its periodic calls by the wall clock. Set back an hour, that would restart no child for an hour.
    # This comes before the first of them, the watchdog's, which would never come again if its clock were changed.
    IOLoop.current().time = time.monotonic  # type: ignore[method-assign]
    if "NOTIFY_SOCKET" in os.environ:
        from task_agent.supervisor.systemd import inform_systemd

        inform_systemd(paths)
    # With no multicast endpoint, circus opens no port.
    arbiter = ForkingArbiter(
        [],
        endpoint(circus_socket(paths)),
        endpoint(circus_socket(paths).with_name("circus-events")),
        check_delay=CHECK_DELAY_S,
        multicast_endpoint="",
        proc_name=getproctitle(),
    )
    arbiter.add_watcher("dispatcher", "dispatcher")
    for number in (signal.SIGTERM, signal.SIGINT):
        arbiter.loop.asyncio_loop.add_signal_handler(number, _quit, arbiter)
    arbiter.loop.call_later(REVIVE_S, _revive, arbiter)
    arbiter.loop.add_callback(_guard_state_folder, arbiter, paths, lock)
    arbiter.start().result()


def _guard_state_folder(arbiter: ForkingArbiter, paths: Paths, lock: PidLock) -> None:
    """Restores the pid file and circus's socket whenever they are gone, and quits if the state folder is."""
    internal = os.open(paths.internal, os.O_PATH)
    binding = Binding(arbiter.ctrl.ctrl_socket.bind, circus_socket(paths), is_bound=True)

    def look() -> None:
        try:
            is_ours = os.path.samestat(os.fstat(internal), paths.internal.stat())
        except FileNotFoundError:
            is_ours = False
        if is_ours:
            paths.create()
        if is_ours and lock.take():
            binding.restore()
        else:  # this daemon is out of reach, and would share the GPUs with the next
            _quit(arbiter)

    def look_again_and_again() -> None:
        with suppress(OSError):  # a task has closed a folder, which the dispatcher undoes
            look()
        arbiter.loop.call_later(GUARD_S, look_again_and_again)

    arbiter.loop.call_later(GUARD_S, look_again_and_again)


def _revive(arbiter: ForkingArbiter) -> None:
    """circus gives up on a child that it could not fork, as when memory is short. The dispatcher revives the rest."""
    if arbiter.get_watcher("dispatcher").is_stopped():
        arbiter.ctrl.dispatch((None, b'{"command": "start", "properties": {"name": "dispatcher"}}'))
    arbiter.loop.call_later(REVIVE_S, _revive, arbiter)


def _quit(arbiter: ForkingArbiter) -> None:
    """circus drops a request to quit that comes while it is busy, so it is asked until it takes it."""
    arbiter.ctrl.dispatch((None, b'{"command": "quit"}'))
    arbiter.loop.call_later(0.05, _quit, arbiter)
