"""The `kubernetes` backend: one Job for each attempt. docs/kubernetes.md shows what its pod holds.

backend.py submits the Job, which manifests.py builds from template.py, arguments.py and launch_script.py. From then on
tracker.py drives the attempt: it gets the pod's status from watcher.py, works in the pod through pod.py and pod.sh,
saves its state in record.py, and derives the result with endings.py.
"""

from task_agent_backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
