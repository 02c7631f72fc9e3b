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
from tornado.ioloop import IOLoop, PeriodicCallback

from task_agent.client.daemon import require_daemon_control
from task_agent.config.loading import load_settings
from task_agent.dispatcher.recovery.state_folder import repair_state_folder
from task_agent.dispatcher.store.files import DatabaseFiles
from task_agent.model.errors import TaskAgentError
from task_agent.node.paths import Paths
from task_agent.protocol import restarts
from task_agent.protocol.sockets import Binding, circus_socket, endpoint, supervisor_pid
from task_agent.supervisor.children import set_process_name
from task_agent.supervisor.forking import ForkingArbiter
from task_agent.supervisor.pid_lock import PidLock

CHECK_DELAY_S = 0.5
RESTART_CHECK_MS = 3000
STATE_FOLDER_CHECK_MS = 2000


def run_supervisor(paths: Paths) -> None:
    """Run the daemon in the foreground until SIGTERM or SIGINT. Tasks keep running after that.

    Raises:
        TaskAgentError: A daemon is running already, the configuration is bad, or a later release wrote the database.
    """
    set_process_name("supervisor")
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
        from task_agent.supervisor.systemd import start_notifying_systemd

        start_notifying_systemd(paths)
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
    PeriodicCallback(lambda: _restart_dispatcher(arbiter), RESTART_CHECK_MS).start()
    arbiter.loop.add_callback(_watch_state_folder, arbiter, paths, lock)  # once circus has made its socket
    arbiter.start().result()


def _watch_state_folder(arbiter: ForkingArbiter, paths: Paths, lock: PidLock) -> None:
    """From now on, restore the pid file and circus's socket if they are deleted, and quit if the state folder is."""
    internal = os.open(paths.internal, os.O_PATH)
    binding = Binding(arbiter.ctrl.ctrl_socket.bind, circus_socket(paths), is_bound=True)

    def is_same_folder() -> bool:
        try:
            return os.path.samestat(os.fstat(internal), paths.internal.stat())
        except FileNotFoundError:
            return False

    def check() -> None:
        with suppress(OSError):  # a task has closed a folder, which the dispatcher undoes
            if is_same_folder():
                paths.create()
                if lock.take():
                    return binding.restore()
            _quit(arbiter)  # this daemon is out of reach, and would share the GPUs with the next

    PeriodicCallback(check, STATE_FOLDER_CHECK_MS).start()


def _restart_dispatcher(arbiter: ForkingArbiter) -> None:
    """Start the dispatcher if circus has given up on it, as after a failed fork. It starts the others itself."""
    if arbiter.get_watcher("dispatcher").is_stopped():
        arbiter.ctrl.dispatch((None, b'{"command": "start", "properties": {"name": "dispatcher"}}'))


def _quit(arbiter: ForkingArbiter) -> None:
    """Ask circus to quit until it does, since it drops a request that comes while it is busy."""
    arbiter.ctrl.dispatch((None, b'{"command": "quit"}'))
    arbiter.loop.call_later(0.05, _quit, arbiter)
