"""Reading a server's task for `task-agent build`, without credentials or anything that belongs to one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from task_agent.clearml.commands.queues import single_task_queue
from task_agent.clearml.source.api import ClearmlApi
from task_agent.clearml.source.diffs import with_inherited_diff
from task_agent.clearml.source.documents import read_document
from task_agent.clearml.source.queues import options_of, server_of
from task_agent.clearml.source.sdk_config import LAUNCHER, LOG_LEVEL, copy_in_task_file
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command, TaskSpec
from task_agent.node.paths import Paths


def read_server_task(
    task: str, flags: Mapping[str, Any], paths: Paths, tools: Path, entry_point: str | None
) -> tuple[TaskSpec, QueueSettings]:
    """Return the task's spec and the queue that the flags describe. Copy the scripts that it needs into `tools`.

    With an `entry_point` (reuse_task or clone_task), the command reports to the server by itself.
    """
    queue = single_task_queue("build", flags, paths)
    options, server = options_of(queue), server_of(queue)
    api = ClearmlApi(server)
    document = with_inherited_diff(api, api.call("tasks.get_by_id", task=task)["task"])
    spec = read_document(document, options, tools / LAUNCHER, api.download)
    spec = replace(spec, secrets=tuple(filter(None, (server.secret_key, server.token, api.token))))
    if spec.command.launcher:
        copy_in_task_file(LAUNCHER, tools)
    if not entry_point:
        return spec, queue
    hosts = {"CLEARML_API_HOST": server.api, "CLEARML_WEB_HOST": server.web, "CLEARML_FILES_HOST": server.files}
    environment = {"CLEARML_LOG_LEVEL": LOG_LEVEL, **spec.environment, **hosts}
    arguments = (copy_in_task_file("report.py", tools), entry_point, task, *spec.command.argv("python3"))
    return replace(spec, command=Command("python", arguments), environment=environment), queue
