"""Work on a thread that, unlike an executor's, keeps no process from ending."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    result: Future[T] = Future()
    threading.Thread(target=copy_context().run, args=(run_into_future, result, work), daemon=True).start()
    return result


def run_into_future(result: Future[T], work: Callable[[], T]) -> None:
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error)
    except SystemExit as error:  # a plugin's `sys.exit` would end only this thread, and leave its caller waiting
        result.set_exception(RuntimeError(f"it called sys.exit({error.code!r})"))
