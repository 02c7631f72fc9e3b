"""Error codes, with which an error that the dispatcher raises keeps its type in the client."""

from task_agent.model.errors import Conflict, InvalidConfig, InvalidSpec, NoSuchTask, TaskAgentError


class SnapshotBaseMissing(TaskAgentError):
    """The snapshot builds on an earlier one that the daemon lacks. The client sends it again in full."""


class UploadRequired(TaskAgentError):
    """The daemon has not received the submit's large packs, or has lost them. The client uploads them."""


# Unreachable has no code on purpose: a client takes it to mean that there is no daemon.
_TYPES: dict[bytes, type[TaskAgentError]] = {
    b"error": TaskAgentError,
    b"invalid-spec": InvalidSpec,
    b"invalid-config": InvalidConfig,
    b"no-such-task": NoSuchTask,
    b"conflict": Conflict,
    b"snapshot-base-missing": SnapshotBaseMissing,
    b"upload-required": UploadRequired,
}
_CODES: dict[type, bytes] = {error_type: code for code, error_type in _TYPES.items()}


def error_code(error: TaskAgentError) -> bytes:
    """Return the code of the error's class, or of its nearest base class that has one."""
    return next(_CODES[base] for base in type(error).__mro__ if base in _CODES)


def error_type(code: bytes) -> type[TaskAgentError]:
    """Return the class for a code. A code that only a newer daemon knows gives TaskAgentError."""
    return _TYPES.get(code, TaskAgentError)
