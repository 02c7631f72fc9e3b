"""What a new configuration does to the queues that there were, and to the tasks that wait in them."""

from collections.abc import Collection, Mapping

from task_agent.dispatcher.scheduling.placement import Placement
from task_agent.dispatcher.store import Store
from task_agent.model.attempt import State
from task_agent.model.errors import InvalidSpec
from task_agent.model.units import format_list

NAMED_TASKS = 8


def removed_queues(store: Store, names: Collection[str]) -> list[str]:
    """A line for each of these queues, which are no longer configured, with the tasks that this strands."""
    lines, counts = [], store.queued_counts()
    for name in sorted(names):
        line = f'the queue "{name}" has been removed'
        if name == "default":
            line += " (it is built in only while queues.d has no file; default.conf with `gpu_groups = auto` keeps it)"
        if name in counts:
            line += f", which strands {_queued_tasks(store, name, counts[name])} until it is configured again"
        lines.append(line)
    return lines


def stranded_tasks(store: Store, placements: Mapping[str, Placement], local: Collection[str]) -> list[str]:
    """A line for each queue that is still there, and has tasks that it can no longer run. `local` take submissions."""
    lines = []
    for name, count in store.queued_counts().items():
        if not (placement := placements.get(name)):
            continue
        if name not in local:
            tasks = _queued_tasks(store, name, count)
            lines.append(f'the queue "{name}" now takes its tasks from {placement.queue.source}, which strands {tasks}')
            continue
        for task, resources in store.heads(name):
            try:
                placement.demand(task, resources.gpus)
            except InvalidSpec as error:
                lines.append(f"task {task} is stranded, with any like it: {error.message}")
    return lines


def _queued_tasks(store: Store, queue: str, count: int) -> str:
    first = [row.id for row in store.tasks([State.QUEUED], queue, NAMED_TASKS, oldest=True)]
    return f"task {format_list(first, count)}"
