"""Makes SIGTERM run a script's abort callback and finish its uploads, before the script ends.

By itself, the SDK runs an abort callback only for an abort that it sees on the server. And it registers a model or an
artifact before it uploads the file, so a script that dies in between leaves an entry without a file.
"""

import functools
import os
import sys
import threading
import time
import traceback
import weakref
from signal import SIGTERM
from typing import Any

_signal = __import__("_signal")  # unlike `signal`, it returns a handler as it was installed
_forked_from: "list[int]" = []


class _Uploads:
    """Tracks the calls in this process that start uploads, and the tasks that they upload to."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tasks: weakref.WeakSet[Any] = weakref.WeakSet()
        self.closing = False
        self._callers: list[int] = []  # thread ids
        self._changed = threading.Condition()

    def __enter__(self) -> None:
        caller = threading.get_ident()
        with self._changed:
            # An upload that began now would be cut short, so its caller waits here for the process to end.
            self._changed.wait_for(lambda: not self.closing or caller in self._callers)
            self._callers.append(caller)

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._callers.remove(threading.get_ident())
            self._changed.notify_all()

    def finish_and_exit(self) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._callers)
            for task in list(self.tasks):
                task.flush(wait_for_uploads=True)
        finally:
            os._exit(128 + SIGTERM)


_uploads = _Uploads()


class _UploadsFirst(int):
    """SIGTERM's handler in place of the default action.

    It equals SIG_DFL, which is what `signal` then shows to a script that looks at the handler or replaces it.
    """

    def __call__(self, number: int, frame: object) -> None:
        if not _uploads.closing:  # a launcher such as torchrun passes on a signal that we have had already
            _uploads.closing = True
            threading.Thread(target=_uploads.finish_and_exit).start()  # the interrupted code may be an upload


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _protect_uploads(task: Any) -> None:
    """Make SIGTERM wait for this task's uploads.

    This is not done for every script: a handler has to wait for a long call into C, and the default action does not.
    """
    if task is not None:
        _uploads.tasks.add(task)
    if _in_main_thread() and _signal.getsignal(SIGTERM) == _signal.SIG_DFL:
        _signal.signal(SIGTERM, _UploadsFirst(_signal.SIG_DFL))


def expect_uploads(task: Any) -> None:
    """Prepare for models that other threads upload, since only the main thread can install a handler."""
    if task.output_uri:
        _protect_uploads(task)


def _tracked(upload: Any, task_of: Any) -> Any:
    """Wrap a method that starts an upload. `task_of` returns the task of the method's object."""

    @functools.wraps(upload)
    def tracked_upload(owner: Any, *args: Any, **kwargs: Any) -> Any:
        with _uploads:
            _protect_uploads(task_of(owner))
            return upload(owner, *args, **kwargs)

    return tracked_upload


class _CallbackFirst:
    """SIGTERM's handler once there is an abort callback. It runs the callback, and then the handler from `before`."""

    def __init__(self, callback: Any, task: Any, before: Any) -> None:
        self._callback, self._task, self.before, self._script = callback, task, before, os.getpid()

    def __call__(self, number: int, frame: object) -> None:
        # In a thread, as under the SDK: a callback may wait for the training loop.
        if _signal.getsignal(number) is self:
            _signal.signal(number, self.before)
            threading.Thread(target=self._call_back_and_resend).start()
        else:  # a later handler, such as Lightning's, has passed the signal on. When to exit is for it to say.
            threading.Thread(target=self._call_back).start()
            if callable(self.before) and not isinstance(self.before, _UploadsFirst):
                self.before(number, frame)

    def _call_back(self) -> None:
        if os.getpid() == self._script:  # and not a data loader that has inherited a handler
            self._callback()
            self._task.flush(wait_for_uploads=True)

    def _call_back_and_resend(self) -> None:
        try:
            self._call_back()
        finally:
            os.kill(os.getpid(), SIGTERM)


def _run_callback_on_sigterm(Task: Any) -> None:
    """Make SIGTERM run the abort callback too. It runs once, whether the SDK or the signal comes first."""
    register, lock = Task.register_abort_callback, threading.Lock()
    due: list[Any] = []

    def once() -> None:
        with lock:
            while due:
                due.pop()()

    def register_abort_callback(task: Any, callback_function: Any, *args: Any, **kwargs: Any) -> None:
        register(task, callback_function and once, *args, **kwargs)
        due[:] = filter(None, [callback_function])
        _protect_uploads(task)
        before = _signal.getsignal(SIGTERM)
        if _in_main_thread() and before is not None and not isinstance(before, _CallbackFirst):
            _signal.signal(SIGTERM, _CallbackFirst(once, task, before))

    Task.register_abort_callback = register_abort_callback


def _end_with_script(number: int, frame: object) -> None:
    """Handle SIGTERM in the SDK's reporter process by outliving the script, whose next flush could otherwise hang."""

    def wait() -> None:
        while os.getppid() == _forked_from[0]:
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _before_fork() -> None:
    _forked_from[:] = [os.getpid()]


def _is_reporter() -> bool:
    """Return whether this fork is the SDK's reporter. Older SDKs reach `fork` through other modules."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "clearml.utilities.process.mp" in modules


def _after_fork() -> None:
    """Remove our handlers from a fork. With one, `Pool.terminate` could not end a fork that is busy in C."""
    _uploads.reset()
    handler = _signal.getsignal(SIGTERM)
    if _is_reporter():
        _signal.signal(SIGTERM, _end_with_script)  # here the script's own handler would save a stale checkpoint
    elif isinstance(handler, (_CallbackFirst, _UploadsFirst)):
        before = getattr(handler, "before", handler)
        _signal.signal(SIGTERM, _signal.SIG_DFL if isinstance(before, _UploadsFirst) else before)


def adapt(Task: Any, OutputModel: Any) -> None:
    Task.upload_artifact = _tracked(Task.upload_artifact, lambda task: task)
    OutputModel.update_weights = _tracked(OutputModel.update_weights, lambda model: model._task)
    if hasattr(Task, "register_abort_callback"):  # an old SDK lacks it
        _run_callback_on_sigterm(Task)
    if hasattr(os, "register_at_fork"):  # Python 3.7
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
