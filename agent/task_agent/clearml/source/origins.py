"""Recording each task's server and workspace, to tell a deleted task from one that belongs to another server."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from task_agent.clearml.source.api import ClearmlApi, Json
from task_agent.dispatcher.sources.contract import EndedTask
from task_agent.model.errors import TaskAgentError
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import write_atomically
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    api: str
    workspace: str  # on a hosted server, keys see only the tasks of their own


def _file(folder: AttemptFolder) -> Path:
    return folder.path / "clearml-origin"


def record_origin(folder: AttemptFolder, api: ClearmlApi, document: Json) -> None:
    origin = Origin(api.server.api, str(document.get("company")))
    write_atomically(_file(folder), msgspec.json.encode(origin), durable=False)


def find_deleted(paths: Paths, tasks: Sequence[EndedTask], apis: Mapping[str, ClearmlApi]) -> list[str]:
    """Return the tasks that their own server no longer has. `apis` are those of the queues that are served, by name.

    A task whose server is not served any more, or does not answer, does not count.
    """
    origins = {api: _origin_served_by(api) for api in set(apis.values())}
    by_origin: dict[Origin | None, list[str]] = defaultdict(list)
    for task in tasks:
        try:
            noted = _file(AttemptFolder.of(paths, task.last_attempt)).read_bytes()
            by_origin[msgspec.json.decode(noted, type=Origin)].append(task.id)
        except FileNotFoundError:  # it was refused before its document was read, or ran under stored format 1
            by_origin[origins[apis[task.queue]] if task.queue in apis else None].append(task.id)
        except (OSError, ValueError) as error:
            log.debug("task %s: its origin cannot be read: %s", task.id, error)
    deleted: list[str] = []
    for origin, api in {origin: api for api, origin in origins.items() if origin}.items():
        with suppress(TaskAgentError):  # its queues show the problem
            kept = {found["id"] for found in api.get_all("tasks", (), id=by_origin[origin])}
            deleted += [id for id in by_origin[origin] if id not in kept]
    return deleted


def _origin_served_by(api: ClearmlApi) -> Origin | None:
    with suppress(TaskAgentError):
        return Origin(api.server.api, api.workspace)
    return None
