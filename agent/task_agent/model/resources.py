"""What a task asks of the machine."""

from task_agent.model.base import Value


class ResourceRequest(Value, frozen=True):
    """None leaves an amount to the task's queue."""

    gpus: int | None = None
    gpu_memory_bytes: int | None = None
    cpus: float | None = None
    memory_bytes: int | None = None
    nodes: int = 1
