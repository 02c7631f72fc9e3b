"""The `kubernetes` section of a queue."""

from typing import Any

from task_agent.backend import Seconds, Section
from task_agent_backends.images.options import ImageOptions


class ResourceAmounts(Section, frozen=True):
    requests: dict[str, str | float] = {}
    limits: dict[str, str | float] = {}


class KubernetesOptions(ImageOptions, frozen=True):
    kubeconfig: str = ""
    context: str = ""
    namespace: str = ""
    template: str | dict[str, Any] = {}  # a YAML file, or the same written in place
    resources: ResourceAmounts = ResourceAmounts()
    gpu_resource: str = "nvidia.com/gpu"
    cache_volume: str = ""  # names of PersistentVolumeClaims
    output_volume: str = ""
    pull_timeout_s: Seconds = 60.0
