"""Adapts the ClearML SDK to the agent, in every Python process of a task.

This file keeps the SDK from swallowing SIGTERM, and applies `sdk_status` and `sdk_stopping` when the SDK is imported.
Those rely on some of the SDK's internals, and each task chooses its own SDK. So if the internals are not the expected
ones, only the SDK's public methods are adapted, and the task's log says so.
"""

import os
import sys

TYPE_CHECKING = False  # every Python process of the task runs this file, so it imports nothing until it is needed
if TYPE_CHECKING:
    from typing import Any

_signal = __import__("_signal")  # `signal` calls it
_install = _signal.signal
_SAID = "TASK_AGENT_UNKNOWN_SDK"


def _caller() -> str:
    """Return the name of the module that called our caller, perhaps through `signal`."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__") == "signal":
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def _install_unless_for_sdk(number: int, handler: object) -> object:
    """Replace `signal.signal`, ignoring the SDK's handler for SIGTERM."""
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


def _has_known_internals(sdk: "Any") -> bool:
    """Return whether the SDK works as `sdk_status.adapt` and `sdk_stopping.adapt` assume."""
    try:
        return (
            "started" in sdk.Task.init.__code__.co_names
            and "_task" in sdk.OutputModel.update_weights.__code__.co_names
            and "wait_for_uploads" in sdk.Task.flush.__code__.co_varnames
            and all(hasattr(sdk.Task, name) for name in ("started", "stopped", "upload_artifact", "output_uri"))
            and "clearml.utilities.process.mp" in sys.modules
        )
    except AttributeError:
        return False


def _adapt(sdk: "Any") -> None:
    status = _load("sdk_status")
    defers_completion = status.defer_completion(getattr(sdk, "Task", None))
    if defers_completion and _has_known_internals(sdk):
        stopping = _load("sdk_stopping")
        stopping.adapt(sdk.Task, sdk.OutputModel)
        status.adapt(sdk.Task, on_attach=stopping.expect_uploads)
        return
    vars(_signal)["signal"] = _install  # without `sdk_stopping`, only the SDK's own handler finishes its uploads
    effects = "a stop may take until SIGKILL"
    if not defers_completion:
        effects += ", and a status that the script sets shows at once, before its files are on disk"
    version = getattr(sdk, "__version__", "(no version)")
    _say_once(f"the agent does not know the internals of clearml {version}, so {effects}")


def _say_once(message: str) -> None:
    """Write an agent message to the task's log, unless another of the task's processes has."""
    if os.environ.get(_SAID):
        return
    os.environ[_SAID] = "1"  # for child processes, in case this folder is read-only
    try:
        os.mkdir(os.path.join(os.path.dirname(__file__), _SAID))
    except FileExistsError:
        return
    except OSError:
        pass
    print("task-agent: " + message, file=sys.stderr, flush=True)


class _OnImport:
    """An import hook that adapts the SDK as soon as it has been imported."""

    def find_spec(self, name: str, path: "Any", target: object = None) -> "Any":
        if name != "clearml" or name in sys.modules:  # a reload finds it adapted already
            return None
        # This hook stays installed: libraries call `find_spec` just to see whether the SDK is there.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec and spec.submodule_search_locations and spec.has_location:  # not a user's clearml.py, or a folder
            execute = spec.loader.exec_module

            def execute_and_adapt(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:  # a zip file has one loader for all of its modules
                    _adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def _run_the_next() -> None:
    """Run the environment's own sitecustomize, which this file hides."""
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
