"""Queues on a ClearML server.

`source` faces the dispatcher, and keeps one `link` for each server and one `run` for each attempt. A run goes through
`claiming`, `documents` and `sdk` to start the task, and its `reporter` and `watch` follow it.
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
