"""circus, made to fork its children where it would start a new Python for each.

They then share the memory of all that the supervisor has imported, and are up within milliseconds.

This uses two private names of circus, `Watcher._process_class` and `Process._worker`. pyproject.toml therefore has an
upper bound on it, and tests/unit/supervisor/test_forking.py fails if they change.
"""

import gc
import os
import signal
import time
import traceback
from typing import Any

import psutil
from circus.arbiter import Arbiter
from circus.process import Process
from circus.sighandler import SysHandler
from circus.watcher import Watcher

from task_agent.protocol.sockets import forget_descriptors
from task_agent.supervisor.children import run_child


class ForkingArbiter(Arbiter):  # type: ignore[misc]
    """An Arbiter whose watchers each fork one child. A watcher's `cmd` is that child's role."""

    def add_watcher(self, name: str, cmd: str, **options: Any) -> Any:
        # Without send_hup, a reload would start a second child beside the first.
        watcher = super().add_watcher(name, cmd, singleton=True, send_hup=True, graceful_timeout=10, **options)
        watcher.__class__ = _ForkingWatcher
        return watcher


class _ForkingWatcher(Watcher):  # type: ignore[misc]
    @property
    def _process_class(self) -> type[Process]:
        return _ForkedProcess

    def spawn_process(self, recovery_wid: int | None = None) -> bool:
        """Return only whether that worked. Given a start time, circus sleeps until the wall clock is past it."""
        return super().spawn_process(recovery_wid) is not False


class _ForkedProcess(Process):  # type: ignore[misc]
    def spawn(self) -> None:
        self.started, supervisor_pid = time.time(), os.getpid()
        gc.freeze()  # a collection in the child would write to every object, and so copy its page
        # Until the child has its own handlers, a signal for it would be passed on to the supervisor's loop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SysHandler.SIGNALS)
        try:
            pid = os.fork()
            if pid == 0:
                self._become_child(supervisor_pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            gc.unfreeze()
        self._worker = _PopenLike(pid)

    def _become_child(self, supervisor_pid: int) -> None:
        try:
            os.setsid()
            _drop_descriptors()
            signal.set_wakeup_fd(-1)
            for number in SysHandler.SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            # circus passes a reload on to every child. Not SIG_IGN, which tools and tasks would inherit.
            signal.signal(signal.SIGHUP, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            run_child(supervisor_pid, self.cmd, self.args or [])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # never back into circus


def _drop_descriptors() -> None:
    """Point every descriptor but stdout and stderr at /dev/null. Closing would let inherited objects hit new files."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {1, 2, null}:
        os.dup2(null, descriptor, inheritable=descriptor == 0)
    forget_descriptors()


class _PopenLike(psutil.Process):
    """A forked child, with as much of Popen's interface as circus uses."""

    stdout = stderr = None
    returncode: int | None = None

    def poll(self) -> int | None:
        try:
            self.returncode = self.wait(0) or 0
        except psutil.TimeoutExpired:
            return None
        return self.returncode
