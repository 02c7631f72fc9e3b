"""Running a call on a daemon thread. Unlike an executor's threads, one that hangs does not keep the process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a new thread with a copy of the current context variables, and return its future."""
    result: Future[T] = Future()
    threading.Thread(target=copy_context().run, args=(run_into_future, result, work), daemon=True).start()
    return result


def run_into_future(result: Future[T], work: Callable[[], T]) -> None:
    """Call `work`, and store its result or its exception in `result`."""
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error)
    except SystemExit as error:  # a plugin's `sys.exit` would end only this thread, and leave its caller waiting
        result.set_exception(RuntimeError(f"it called sys.exit({error.code!r})"))
