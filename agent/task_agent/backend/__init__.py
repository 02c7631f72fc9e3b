"""The public contract between the agent and a backend. docs/backends.md explains how to write one."""

from task_agent.backend.contract import (
    Backend,
    BackendContext,
    Check,
    Exited,
    Job,
    Lost,
    Pending,
    Running,
    Status,
)
from task_agent.model.attempt import Handle, Reason
from task_agent.model.errors import BackendUnavailable, InvalidSpec, PrepareFailed
from task_agent.model.units import Section

__all__ = [
    "Backend",
    "BackendContext",
    "BackendUnavailable",
    "Check",
    "Exited",
    "Handle",
    "InvalidSpec",
    "Job",
    "Lost",
    "Pending",
    "PrepareFailed",
    "Reason",
    "Running",
    "Section",
    "Status",
]
