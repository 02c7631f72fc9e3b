"""Keeps the ClearML SDK away from SIGTERM, so that a script that has called `Task.init` stops like any other.

The SDK's handler swallows the signal if the script has no handler, and shuts reporting down before calling one that
it has.
"""

import os
import sys

_signal = __import__("_signal")  # `signal` calls it, and would cost every process milliseconds to import
_install = _signal.signal


def _callers() -> "list[str]":
    frame, modules = sys._getframe(1).f_back, []
    while frame:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return [module for module in modules if module != "signal"]


def _install_unless_for_sdk(number: int, handler: object) -> object:
    """Set the action for the given signal, and return the previous one."""
    if number == _signal.SIGTERM and "".join(_callers()[:1]).startswith(("clearml.", "trains.")):
        return _signal.getsignal(number)
    return _install(number, handler)


def _after_fork() -> None:
    """The SDK's reporter is a fork of the script. It must not run the script's handler, and save a stale checkpoint."""
    if "clearml.utilities.process.mp" in _callers()[:1]:
        _install(_signal.SIGTERM, _signal.SIG_DFL)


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
    if hasattr(os, "register_at_fork"):  # Python 3.7
        os.register_at_fork(after_in_child=_after_fork)
    _run_the_next()
