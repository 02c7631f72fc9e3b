"""Makes a script that uses the ClearML SDK stop like any other.

Left alone, the SDK swallows SIGTERM, erases a request to stop that comes just before `Task.init`, and runs an abort
callback only for an abort that it hears of from the server.
"""

import os
import sys

TYPE_CHECKING = False  # every Python process of the task runs this file, so it imports nothing until it is needed
if TYPE_CHECKING:
    from typing import Any

_signal = __import__("_signal")  # `signal` calls it
_install = _signal.signal
_forked_from: "list[int]" = []


def _caller() -> str:
    """The module that called our caller, perhaps through `signal`."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__") == "signal":
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def _install_unless_for_sdk(number: int, handler: object) -> object:
    """Set the action for the given signal, and return the previous one."""
    if number == _signal.SIGTERM and _caller().startswith(("clearml.", "trains.")):
        return _signal.getsignal(number)
    return _install(number, handler)


class _CallbackFirst:
    """SIGTERM's handler once there is an abort callback. After that, the signal does what it did `before`."""

    def __init__(self, callback: "Any", task: "Any", before: "Any") -> None:
        self._callback, self._task, self.before, self._script = callback, task, before, os.getpid()

    def __call__(self, number: int, frame: object) -> None:
        from threading import Thread  # as under the SDK: a callback may wait for the training loop

        if _signal.getsignal(number) is self:
            _install(number, self.before)
            Thread(target=self._call_back_and_resend).start()
        else:  # a later handler, such as Lightning's, has passed the signal on. When to exit is for it to say.
            Thread(target=self._call_back).start()
            if callable(self.before):
                self.before(number, frame)

    def _call_back(self) -> None:
        if os.getpid() == self._script:  # and not a data loader that has inherited a handler
            self._callback()
            self._task.flush(wait_for_uploads=True)

    def _call_back_and_resend(self) -> None:
        try:
            self._call_back()
        finally:
            os.kill(os.getpid(), _signal.SIGTERM)


def _end_with_script(number: int, frame: object) -> None:
    """SIGTERM's handler in the SDK's reporter. Were that to die first, the script's next flush could wait for ever."""
    from threading import Thread
    from time import sleep

    def wait() -> None:
        while os.getppid() == _forked_from[0]:
            sleep(0.05)
        os._exit(0)

    Thread(target=wait, daemon=True).start()


def _before_fork() -> None:
    _forked_from[:] = [os.getpid()]


def _after_fork() -> None:
    handler = _signal.getsignal(_signal.SIGTERM)
    if _caller() == "clearml.utilities.process.mp":  # the reporter, where the script's would save a stale checkpoint
        _install(_signal.SIGTERM, _end_with_script)
    elif isinstance(handler, _CallbackFirst):  # with which `Pool.terminate` could not end a fork that is busy in C
        _install(_signal.SIGTERM, handler.before)


def _skip_second_start(Task: "Any") -> None:
    """The agent has marked the task started. Doing so again would undo an abort that the agent has yet to see."""
    started = Task.started

    def started_unless_by_init(task: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        attaching = sys._getframe(1).f_code.co_name == "init" and task.id == os.environ.get("CLEARML_TASK_ID")
        # One of the task's earlier scripts may have marked it completed.
        return None if attaching and task.status != "completed" else started(task, *args, **kwargs)

    Task.started = started_unless_by_init


def _run_callback_on_sigterm(Task: "Any") -> None:
    """The callback runs once, whether the SDK or the signal comes first."""
    import threading

    register, lock = Task.register_abort_callback, threading.Lock()
    due: list[Any] = []

    def once() -> None:
        with lock:
            while due:
                due.pop()()

    def register_abort_callback(task: "Any", callback_function: "Any", *args: "Any", **kwargs: "Any") -> None:
        register(task, callback_function and once, *args, **kwargs)
        due[:] = filter(None, [callback_function])
        before = _signal.getsignal(_signal.SIGTERM)
        can_handle = threading.current_thread() is threading.main_thread() and before is not None
        if can_handle and not isinstance(before, _CallbackFirst):
            _install(_signal.SIGTERM, _CallbackFirst(once, task, before))

    Task.register_abort_callback = register_abort_callback


class _OnImport:
    """Adapts the SDK's Task class as soon as there is one."""

    def find_spec(self, name: str, path: "Any", target: object = None) -> "Any":
        if name != "clearml.task":
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_adapt(module: "Any") -> None:
            execute(module)
            _skip_second_start(module.Task)
            if hasattr(module.Task, "register_abort_callback"):  # an old SDK lacks it
                _run_callback_on_sigterm(module.Task)

        spec.loader.exec_module = execute_and_adapt
        return spec


def _run_the_next() -> None:
    """The environment may have a sitecustomize of its own, which this file hides."""
    here, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    vars(_signal)["signal"] = _install_unless_for_sdk
    sys.meta_path.insert(0, _OnImport())
    if hasattr(os, "register_at_fork"):  # Python 3.7
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    _run_the_next()
