"""Finding which other tasks' files a task uses, as far as its spec shows."""

import os
import re
from collections.abc import Iterable
from functools import cache

from task_agent.model.task import InPlace, Repository, TaskSpec
from task_agent.node.paths import Paths


def tasks_used_by(spec: TaskSpec, paths: Paths, real_paths: Iterable[str] = ()) -> set[str]:
    """Return the ids of the tasks in whose folders the spec, or one of `real_paths`, names a path."""
    texts = [
        *real_paths,
        *spec.linked,
        *spec.command.args,
        *spec.environment.values(),
        *spec.python_path,
        *spec.container.arguments,
        *spec.requirements.packages,
        spec.requirements.activated or "",
    ]
    if isinstance(spec.code, InPlace):
        texts.append(spec.code.path)
    elif isinstance(spec.code, Repository):
        texts.append(spec.code.url)
    mention, task_folder = _patterns(paths)
    used = set()
    for path in mention.findall("\n".join(texts)):
        # As it is written, and as it leads: tasks/1/../2 needs both.
        for form in (path, os.path.normpath(path)):
            if found := task_folder.match(form):
                used.add(found[1])
    return used


@cache
def _patterns(paths: Paths) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern that finds paths below the tasks folder in a text, and one that takes the id from a path."""
    tasks = "|".join(re.escape(str(folder)) for folder in {paths.tasks, paths.state / "tasks"})
    records = re.escape(str(paths.records.relative_to(paths.tasks)))
    return re.compile(rf"(?:{tasks})/[\w./-]+"), re.compile(rf"(?:{tasks})/+(?:{records}/)?([A-Za-z0-9]+)(?:/|$)")
