"""The entry point of the dispatcher's process."""

import fcntl
import os
import signal

from task_agent.dispatcher.circus_client import CircusClient
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.recovery.state_folder import repair_state_folder
from task_agent.dispatcher.requests.server import RequestServer
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop


def run_dispatcher(paths: Paths) -> None:
    """Serve until SIGTERM. SIGHUP reloads the configuration."""
    loop = Loop()
    signal.signal(signal.SIGHUP, lambda *_: loop.soon(lambda: dispatcher.queues.reload()))
    repair_state_folder(paths)
    with (paths.internal / "dispatcher.lock").open("a") as lock:
        # Before binding: ZeroMQ would take the address from a predecessor that is still alive.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        dispatcher = Dispatcher(paths, loop, Clock(), CircusClient(paths))
        RequestServer(dispatcher, Janitor(dispatcher))
        signal.signal(signal.SIGTERM, lambda *_: loop.soon(lambda: _exit(dispatcher)))
        while True:
            loop.turn(dispatcher.step())


def _exit(dispatcher: Dispatcher) -> None:
    dispatcher.close()
    os._exit(0)
