"""From a request to the tasks that it stands for, or to a refusal."""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from task_agent.dispatcher.core import Dispatcher
from task_agent.model.errors import InvalidSpec
from task_agent.model.messages import Submit
from task_agent.model.secrets import without_secrets_in_name
from task_agent.model.settings import QueueSettings
from task_agent.model.task import InPlace, TaskSpec

MAX_SWEEP = 100_000


def check(dispatcher: Dispatcher, request: Submit) -> QueueSettings:
    """The queue that takes it."""
    spec = request.spec
    open_to_us = [
        name
        for name, placement in dispatcher.placements.items()
        if (source := dispatcher.sources.get(placement.queue.source)) and source.takes_submissions
    ]
    name = request.queue or (open_to_us[0] if len(open_to_us) == 1 else "default")
    if name not in open_to_us:
        problem = f"there is no queue {name!r}"
        if placement := dispatcher.placements.get(name):
            problem = f"the queue {name!r} takes its tasks from {placement.queue.source}"
        choices = f"choose one with --queue: {', '.join(open_to_us)}" if open_to_us else "no queue here is local"
        raise InvalidSpec(
            problem, f"{choices}; a new file in {dispatcher.paths.config}/queues.d needs `task-agent reload`"
        )
    placement = dispatcher.placements[name]
    placement.demand("", spec.gpus)
    in_place = [spec.code.path] if isinstance(spec.code, InPlace) else []
    for path in (*in_place, *spec.linked):
        if not os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0)):
            hint = "move it to a folder that the daemon's user may enter and read, or give that user access"
            raise InvalidSpec(f"the daemon cannot reach {path}", hint)
    return placement.queue


def expand(spec: TaskSpec, sweep: Mapping[str, Sequence[str]]) -> list[TaskSpec]:
    """One task for each point of the grid. A value is put in once, and is not searched for keys itself."""
    if (size := math.prod(map(len, sweep.values()))) > MAX_SWEEP:
        raise InvalidSpec(f"the sweep has {size:,} tasks, and the limit is {MAX_SWEEP:,}", "submit it in parts")
    if not sweep:
        return [spec]
    placeholder = re.compile("|".join(re.escape(f"{{{key}}}") for key in sweep))

    def at(point: dict[str, str]) -> TaskSpec:
        def fill(text: str) -> str:
            return placeholder.sub(lambda match: point[match[0][1:-1]], text)

        suffix = "" if placeholder.search(spec.name) else "".join(f" {key}={value}" for key, value in point.items())
        command = replace(spec.command, args=tuple(map(fill, spec.command.args)))
        environment = {name: fill(value) for name, value in spec.environment.items()}
        filled = replace(spec, name=fill(spec.name) + suffix, command=command, environment=environment)
        return without_secrets_in_name(filled, point)

    return [at(dict(zip(sweep, values, strict=True))) for values in itertools.product(*sweep.values())]
