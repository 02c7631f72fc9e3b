"""Giving a task what the ClearML SDK needs: a clearml.conf, variables, and the hook that adapts it to the agent."""

import json
import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.in_task.sdk_status import REPORTED_TASK
from task_agent.clearml.source.api import ClearmlApi
from task_agent.model.attempt import Attempt
from task_agent.model.task import TaskSpec
from task_agent.node.disk.files import write_atomically
from task_agent.node.environment import inherited_environment

LAUNCHER = "launch.py"
HOOKS = ("sitecustomize.py", "sdk_status.py", "sdk_stopping.py")
LOG_LEVEL = "INFO"  # clearml-agent's default. At the SDK's own, nothing says that a model was not uploaded.


def copy_in_task_file(name: str, folder: Path) -> str:
    """Copy a file of the `in_task` package into `folder`, and return its path there."""
    folder.mkdir(exist_ok=True)
    return shutil.copyfile(Path(__file__).parents[1] / "in_task" / name, str(folder / name))


def inject_sdk_config(
    spec: TaskSpec, private: Path, api: ClearmlApi, options: ClearmlOptions, attempt: Attempt, worker: str
) -> TaskSpec:
    """Write the SDK's files into `private`, and return the spec with the variables that point to them."""
    server, hooks, config_file = api.server, private / "python", private / "clearml.conf"
    for name in HOOKS:
        copy_in_task_file(name, hooks)
    if spec.command.launcher:
        copy_in_task_file(LAUNCHER, private)

    config = {**options.config, "api": dict(options.config["api"])}
    if isinstance(server.verify, str) and os.path.isfile(server.verify):  # a container does not see the original
        config["api"]["verify_certificate"] = shutil.copyfile(server.verify, str(private / "clearml-ca.pem"))
    # The SDK's parser knows no \u escapes.
    write_atomically(config_file, json.dumps(config, ensure_ascii=False, indent=2).encode(), durable=False)

    inherited = inherited_environment(attempt.queue.inherited)
    chosen = {**inherited, **attempt.queue.environment, **spec.environment}
    given = {"TASK_ID": attempt.task, "WORKER_ID": worker, "CONFIG_FILE": str(config_file), "LOG_TASK_TO_BACKEND": "0"}
    given |= {"API_HOST": server.api, "WEB_HOST": server.web, "FILES_HOST": server.files}
    given["LOG_LEVEL"] = chosen.get("CLEARML_LOG_LEVEL") or chosen.get("TRAINS_LOG_LEVEL") or LOG_LEVEL
    environment = {f"{prefix}_{name}": value for name, value in given.items() for prefix in ("CLEARML", "TRAINS")}
    environment[REPORTED_TASK] = attempt.task if options.report else ""
    if options.services:
        environment["CLEARML_AGENT_SERVICE_TASK"] = "1"
    # What the daemon has inherited may be for another server. To the SDK, empty is unset.
    own = {"API_ACCESS_KEY": server.access_key, "API_SECRET_KEY": server.secret_key}
    own |= {"AUTH_TOKEN": "", "API_HOST_VERIFY_CERT": ""}
    for name, value in own.items():
        environment |= {key: value for key in (f"CLEARML_{name}", f"TRAINS_{name}") if key in inherited}
    if not server.secret_key:
        environment["CLEARML_AUTH_TOKEN"] = api.token
    return replace(
        spec,
        environment={**spec.environment, **environment},
        python_path=(str(hooks), *spec.python_path),
        secrets=tuple(filter(None, (server.secret_key, server.token, environment.get("CLEARML_AUTH_TOKEN")))),
    )
