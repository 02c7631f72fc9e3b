"""The resources that a task asks for."""

from task_agent.model.base import Value


class ResourceRequest(Value, frozen=True):
    """What the scheduler must find for a task. For an amount that is None, the queue's default applies."""

    gpus: int | None = None
    gpu_memory_bytes: int | None = None
    cpus: float | None = None
    memory_bytes: int | None = None
    nodes: int = 1
