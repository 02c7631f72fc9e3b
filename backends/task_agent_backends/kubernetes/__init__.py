"""One Job for each attempt. docs/kubernetes.md shows what its pod holds."""

from task_agent_backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
