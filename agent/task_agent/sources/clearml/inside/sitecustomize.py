"""Lets SIGTERM end a script that has called `Task.init`, as it would any other.

The SDK installs a handler that calls the one before it, and does nothing at all if that was the default. So in that
case alone its handler is not installed. A script's own handler, set before or after, works as it always does.
"""

import os
import sys

_signal = __import__("_signal")  # `signal` calls it, and would cost every process milliseconds to import
_install = _signal.signal


def _install_unless_deaf(number: int, handler: object) -> object:
    """Set the action for the given signal, and return the previous one."""
    from_sdk = type(getattr(handler, "__self__", None)).__name__ == "ExitHooks"
    if from_sdk and number == _signal.SIGTERM and _signal.getsignal(number) == _signal.SIG_DFL:
        return _signal.SIG_DFL
    return _install(number, handler)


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
    vars(_signal)["signal"] = _install_unless_deaf
    _run_the_next()
