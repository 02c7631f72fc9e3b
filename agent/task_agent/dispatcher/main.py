"""The dispatcher's process."""

import fcntl
import os
import signal

from task_agent.dispatcher.circus_client import CircusControl
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.requests.control import Control
from task_agent.dispatcher.recovery.state_folder import repair_state_folder
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop


def run_dispatcher(paths: Paths) -> None:
    loop = Loop()
    signal.signal(signal.SIGHUP, lambda *_: loop.soon(lambda: dispatcher.reload()))
    repair_state_folder(paths)
    with (paths.internal / "dispatcher.lock").open("a") as lock:
        # Before binding: ZeroMQ would take the address from a predecessor that still lives.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        dispatcher = Dispatcher(paths, loop, Clock(), CircusControl(paths))
        Control(dispatcher, Janitor(dispatcher))
        signal.signal(signal.SIGTERM, lambda *_: loop.soon(lambda: _leave(dispatcher)))
        while True:
            loop.turn(dispatcher.work())


def _leave(dispatcher: Dispatcher) -> None:
    dispatcher.close()
    os._exit(0)
