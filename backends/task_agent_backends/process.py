"""Another import path for `task_agent.backend.ProcessBackend` and `Launch`, which published backends use."""

from task_agent.backend import Launch, ProcessBackend

__all__ = ["Launch", "ProcessBackend"]
