"""Expanding a sweep's template and grid into its tasks."""

import math
from collections.abc import Mapping, Sequence

from msgspec import json
from msgspec.structs import replace

from task_agent.dispatcher.coroutines import CHUNK
from task_agent.dispatcher.store import NewTask, Sweep
from task_agent.model.errors import InvalidSpec
from task_agent.model.secrets import without_secrets_in_name
from task_agent.model.sweeps import placeholders
from task_agent.model.task import TaskSpec

MAX_SWEEP = 100_000
CHUNK_BYTES = 2 << 20


def sweep_size(grid: Mapping[str, Sequence[str]]) -> int:
    """Return the number of tasks in the grid. Raises InvalidSpec if it has none, or too many."""
    size = math.prod(map(len, grid.values()))
    if size > MAX_SWEEP:
        raise InvalidSpec(f"the sweep has {size:,} tasks, and the limit is {MAX_SWEEP:,}", "submit it in parts")
    if not size:
        raise InvalidSpec("a key of the sweep has no value", "write it as in --sweep lr=0.1,0.01")
    return size


def next_tasks(sweep: Sweep, first: int) -> list[NewTask]:
    """Return the sweep's tasks from the index `first` on, as many as one transaction should write."""
    count = min(CHUNK, 1 + CHUNK_BYTES // len(json.encode(sweep.template)))
    tasks = []
    for index in range(first, min(first + count, sweep.size)):
        seq, params = sweep.first_seq + index, _point(sweep.grid, index)
        tasks.append(NewTask(seq, str(seq), _fill(sweep.template, params), params))
    return tasks


def _point(grid: Mapping[str, Sequence[str]], index: int) -> dict[str, str]:
    """Return the values of the task with this index. The last key changes fastest."""
    values = {}
    for key in reversed(list(grid)):
        index, position = divmod(index, len(grid[key]))
        values[key] = grid[key][position]
    return {key: values[key] for key in grid}


def _fill(spec: TaskSpec, point: dict[str, str]) -> TaskSpec:
    """Return the spec with its placeholders filled in. A value is not itself searched for placeholders."""
    placeholder = placeholders(tuple(point))

    def fill(text: str) -> str:
        return placeholder.sub(lambda match: point[match[1]], text)

    suffix = "" if placeholder.search(spec.name) else "".join(f" {key}={value}" for key, value in point.items())
    command = replace(spec.command, args=tuple(map(fill, spec.command.args)))
    environment = {name: fill(value) for name, value in spec.environment.items()}
    filled = replace(spec, name=fill(spec.name) + suffix, command=command, environment=environment)
    return without_secrets_in_name(filled, point)
