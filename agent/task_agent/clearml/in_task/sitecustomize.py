"""Adapts the ClearML SDK to the agent, in every Python process of a task.

This file keeps the SDK from swallowing SIGTERM. When the SDK is imported, it loads `sdk_stopping` and `sdk_status`.
"""

import os
import sys

TYPE_CHECKING = False  # every Python process of the task runs this file, so it imports nothing until it is needed
if TYPE_CHECKING:
    from typing import Any

_signal = __import__("_signal")  # `signal` calls it
_install = _signal.signal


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


def _load(name: str) -> "Any":
    """Import a file from this folder, which is no longer on `sys.path`."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec: Any = spec_from_file_location("task_agent_" + name, os.path.join(os.path.dirname(__file__), name + ".py"))
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
            stopping = _load("sdk_stopping")
            stopping.adapt(module.Task, module.OutputModel)
            _load("sdk_status").adapt(module.Task, on_attach=stopping.expect_uploads)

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
    _run_the_next()
