"""The source that serves the queues of ClearML servers.

`source` implements the dispatcher's contract. For each server it keeps a `poller`, which polls queues and running
tasks, and a reporter of `workers`. For each attempt it starts an `attempt_thread`, which goes through these steps:

1. `claiming` pops the task and marks it started. If the result is unknown, `uncertain_claims` takes over.
2. `documents` turns the task into a TaskSpec, and `sdk_config` adds what the SDK needs.
3. `reporter` sends the log and the final status, while `status_watch` stops the attempt if the server says so.
"""

from typing import Any

from task_agent.model.conventions import Conventions

CONVENTIONS = Conventions(
    # clearml-agent's own variables may hold git logins. With PROC_MASTER, the SDK would take a task for a subprocess.
    withheld_prefixes=(
        "CLEARML_AGENT__",
        "CLEARML_AGENT_GIT_",
        "TRAINS_AGENT_GIT_",
        "CLEARML_PROC_MASTER",
        "TRAINS_PROC_MASTER",
    ),
    overridable_prefixes=("CLEARML_", "TRAINS_"),
    server_variables=("CLEARML_API_HOST", "CLEARML_FILES_HOST"),
    image_variable="CLEARML_DOCKER_IMAGE",
    container_labels={"clearml-worker-id": "CLEARML_WORKER_ID"},
    skip_install_variable="CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL",
    image_python_variable="CLEARML_AGENT_SKIP_PIP_VENV_INSTALL",
)


def __getattr__(name: str) -> Any:
    """Import the source on first use: workers need only CONVENTIONS, and some commands only the API client."""
    if name != "ClearmlSource":
        raise AttributeError(name)
    from task_agent.clearml.source.source import ClearmlSource

    return ClearmlSource
