"""One batch job for each attempt, with code and environment on the shared file system."""

from task_agent_backends.slurm.backend import SlurmBackend

__all__ = ["SlurmBackend"]
