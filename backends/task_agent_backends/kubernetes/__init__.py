"""One Job for each attempt. docs/kubernetes.md shows what its pod holds.

backend.py submits the Job that manifests.py makes from template.py, arguments.py and launch.py. Then tracker.py tells
the rest of the story. It hears of the pod from watcher.py, works in it through pod.py and pod.sh, keeps its place in
record.py, and has endings.py name the result.
"""

from task_agent_backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
