"""The supervisor: circus, with the dispatcher as its first child. The dispatcher asks it for the workers."""

import asyncio
import fcntl
import logging
import os
import signal
from contextlib import suppress

from circus.exc import ConflictError
from setproctitle import getproctitle

from task_agent.config.loading import load_settings
from task_agent.dispatcher.store import Store
from task_agent.host.paths import Paths
from task_agent.ipc.sockets import circus_socket, endpoint, pid_file, supervisor_pid
from task_agent.model.errors import TaskAgentError
from task_agent.supervisor.children import take_name
from task_agent.supervisor.forking import ForkingArbiter
from task_agent.supervisor.launch import take_charge

CHECK_DELAY_S = 0.5
REVIVE_S = 3.0


def run_supervisor(paths: Paths) -> None:
    """Runs in the foreground until SIGTERM or SIGINT. Tasks keep running after it."""
    take_name("supervisor")
    take_charge(paths)
    paths.create()
    # What would keep the dispatcher from starting is reported here, where somebody is looking. The lock comes after,
    # since clients wait for a daemon that holds it.
    if supervisor_pid(paths) is None:
        load_settings(paths.config)  # this also imports the queues' plugins, once for all children
    with open(os.open(pid_file(paths), os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            problem = f"a daemon is already running on {paths.state} (pid {supervisor_pid(paths)})"
            raise TaskAgentError(
                problem, "`task-agent reload` applies changes; `task-agent daemon --stop` ends it"
            ) from None
        Store(paths.internal, read_only=True).close()  # refuses a newer format
        lock.truncate()
        with suppress(OSError):  # a full disk
            lock.write(f"{os.getpid()}\n".encode())
        os.environ.update(paths.environment())
        os.chdir("/")
        _run_circus(paths)
        lock.truncate(0)


def _run_circus(paths: Paths) -> None:
    logging.getLogger("circus").setLevel(logging.ERROR)
    # While circus stops, its own periodic check is refused, and tornado would log that as a crash.
    logging.getLogger("tornado.application").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], ConflictError))
    )
    asyncio.set_event_loop(asyncio.new_event_loop())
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
    arbiter.start().result()


def _revive(arbiter: ForkingArbiter) -> None:
    """circus gives up on a child that it could not fork, as when memory is short. The dispatcher revives the rest."""
    if arbiter.get_watcher("dispatcher").is_stopped():
        arbiter.ctrl.dispatch((None, b'{"command": "start", "properties": {"name": "dispatcher"}}'))
    arbiter.loop.call_later(REVIVE_S, _revive, arbiter)


def _quit(arbiter: ForkingArbiter) -> None:
    """circus drops a request to quit that comes while it is busy, so it is asked until it takes it."""
    arbiter.ctrl.dispatch((None, b'{"command": "quit"}'))
    arbiter.loop.call_later(0.05, _quit, arbiter)
