"""The dispatcher's process."""

import fcntl
import os
import signal

from task_agent.dispatcher.control import Control
from task_agent.dispatcher.core import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.host.paths import Paths
from task_agent.ipc.loop import Loop


def run_dispatcher(paths: Paths) -> None:
    loop = Loop()
    signal.signal(signal.SIGHUP, lambda *_: loop.soon(lambda: dispatcher.config.reload()))
    with (paths.internal / "dispatcher.lock").open("a") as lock:
        # Before binding: ZeroMQ would take the address from a predecessor that still lives.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        dispatcher = Dispatcher(paths, loop)
        loop.every(2, lambda: _quit_if_deleted(lock.fileno()))
        control = Control(dispatcher, Janitor(dispatcher))
        signal.signal(signal.SIGTERM, lambda *_: loop.soon(lambda: _leave(dispatcher)))
        while True:
            revision = None
            while revision != dispatcher.store.revision:  # a reply that was held may itself add tasks
                dispatcher.settle()
                revision = dispatcher.store.revision
                wait_s = control.answer_held()
            loop.turn(wait_s)


def _quit_if_deleted(lock: int) -> None:
    """Without its state folder this daemon is out of reach, and would share the GPUs with the next."""
    if os.fstat(lock).st_nlink == 0:
        os.kill(os.getppid(), signal.SIGTERM)


def _leave(dispatcher: Dispatcher) -> None:
    for source in dispatcher.sources.values():
        dispatcher.loop.guarded(source.close)
    os._exit(0)
