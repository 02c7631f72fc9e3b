"""The public API for backends. A backend imports only this module and, to build environments, `task_agent.envs`.

docs/backends.md explains how to write one. The contract test suite is `task_agent.backend.suite`, which needs pytest.
"""

from task_agent.backend.contract import Backend, BackendContext, Check
from task_agent.backend.exit_record import Cause, ExitRecord
from task_agent.backend.job import Job
from task_agent.backend.launch import GpuNumbering, Launch, LaunchSpec, View
from task_agent.backend.process import ProcessBackend
from task_agent.backend.scripts import install_log_copier, install_view
from task_agent.backend.setup import Setup, ToolResult
from task_agent.backend.status import Exited, Lost, Pending, Running, Status
from task_agent.backend.unpacking import unpack_outputs
from task_agent.backoff import Backoff
from task_agent.model.attempt import Facts, Gpu, Handle, Moment, Reason
from task_agent.model.base import Section
from task_agent.model.errors import BackendUnavailable, InvalidConfig, InvalidSpec, PrepareFailed, TaskAgentError
from task_agent.model.logs import Part
from task_agent.model.secrets import secrets_in
from task_agent.model.task import ContainerRequest
from task_agent.model.units import Bytes, Positive, Seconds, parse_size
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.disk.files import remove_tree, walk, write_atomically
from task_agent.node.disk.locks import locked
from task_agent.node.environment import inherited_environment
from task_agent.node.paths import Paths

__all__ = [  # noqa: RUF022 - grouped by purpose
    # What a backend is
    "Backend",
    "ProcessBackend",
    "BackendContext",
    "Check",
    # What it is given
    "Job",
    "Setup",
    "ToolResult",
    "AttemptFolder",
    "Part",
    "Paths",
    "Gpu",
    "ContainerRequest",
    # How it launches a command, and learns how that ended
    "Launch",
    "LaunchSpec",
    "GpuNumbering",
    "View",
    "ExitRecord",
    "Cause",
    "install_log_copier",
    "install_view",
    "unpack_outputs",
    # What it answers
    "Handle",
    "Status",
    "Pending",
    "Running",
    "Exited",
    "Lost",
    "Reason",
    "Facts",
    # What it raises
    "TaskAgentError",
    "BackendUnavailable",
    "PrepareFailed",
    "InvalidSpec",
    "InvalidConfig",
    # Its options
    "Section",
    "Seconds",
    "Bytes",
    "Positive",
    "parse_size",
    # Utilities
    "Backoff",
    "Clock",
    "Moment",
    "inherited_environment",
    "secrets_in",
    "locked",
    "remove_tree",
    "walk",
    "write_atomically",
]
