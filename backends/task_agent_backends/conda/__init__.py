"""The `conda` backend: a sealed conda prefix, with the task's pip packages and a thin layer on top."""

from task_agent_backends.conda.backend import CondaBackend

__all__ = ["CondaBackend"]
