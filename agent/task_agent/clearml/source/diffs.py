"""Finding the uncommitted changes of a clone, when they were too large for the task and went into an artifact.

A clone gets no artifacts, and no record of its original. Its `parent` is the original, or the original's own parent, or
the optimizer or pipeline that made it, and those name their base tasks.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from task_agent.clearml.source.api import ClearmlApi, Json
from task_agent.clearml.source.documents import DIFF_ARTIFACT, OVERSIZED
from task_agent.config.tree import get
from task_agent.model.errors import InvalidSpec

MAX_GENERATIONS = 5
_SAME_SCRIPT = ("script.repository", "script.working_dir", "script.entry_point")
_FIELDS = (*_SAME_SCRIPT, "execution.artifacts", "started")
_BASE_TASK, _PIPELINE = "hyperparams.General.opt/base_task_id.value", "configuration.Pipeline.value"


def with_inherited_diff(api: ClearmlApi, task: Json) -> Json:
    """Return the task with its original's diff artifact, if it needs one and that can be found."""
    if not str(get(task, "script.diff")).startswith(OVERSIZED) or _diff_artifact(task):
        return task
    created = datetime.fromisoformat(task["created"])
    found = {}
    for relative in _relatives(api, task):
        same_script = all(get(relative, path) == get(task, path) for path in _SAME_SCRIPT)
        artifact = _diff_artifact(relative)
        if same_script and artifact and _was_there(created, relative, artifact):
            found[artifact.get("hash") or artifact.get("uri")] = relative["id"], artifact
    if len(found) > 1:
        tasks = " and ".join(sorted(id for id, _ in found.values()))
        raise InvalidSpec(
            f"the task's uncommitted changes were too large to store, and could be those of the tasks {tasks}",
            "commit the changes and run the script again",
        )
    return {**task, "execution": {"artifacts": [artifact for _, artifact in found.values()]}}


def _was_there(when: datetime, task: Json, artifact: Json) -> bool:
    """Return whether the artifact existed at `when`, the time of the cloning.

    A later upload is from another run: the SDK resets and reuses a task whose script is started again.
    """
    started = task.get("started")  # by the server's clock, while the artifact's time is by its uploader's
    return artifact.get("timestamp", 0) <= when.timestamp() or bool(started and datetime.fromisoformat(started) <= when)


def _relatives(api: ClearmlApi, task: Json) -> Iterator[Json]:
    """Yield every task that this one may have been cloned from."""
    ancestors: set[str] = set()
    ids = _sources(task)
    for _ in range(MAX_GENERATIONS):
        generation = list(api.get_all("tasks", [*_FIELDS, "parent", _BASE_TASK, _PIPELINE], id=sorted(ids)))
        yield from generation
        ancestors |= ids
        ids = {id for ancestor in generation for id in _sources(ancestor)} - ancestors
    if ancestors:
        yield from api.get_all("tasks", _FIELDS, parent=sorted(ancestors))


def _sources(task: Json) -> set[str]:
    """Return the ids of a task's parent, and of the base tasks that it clones if it is an optimizer or a pipeline."""
    ids = [task.get("parent"), get(task, _BASE_TASK)]
    with suppress(ValueError, AttributeError):  # any task may have a configuration of this name
        ids += [step.get("base_task_id") for step in json.loads(get(task, _PIPELINE, "")).values()]
    return {id for id in ids if id and isinstance(id, str)}


def _diff_artifact(task: Json) -> Json | None:
    return next((each for each in get(task, "execution.artifacts", ()) if each.get("key") == DIFF_ARTIFACT), None)
