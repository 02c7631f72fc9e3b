"""Queues on a ClearML server.

`source` faces the dispatcher, and keeps one `link` for each server and one `run` for each attempt. A run goes through
`claiming`, `documents` and `sdk` to start the task, and its `reporter` and `watch` follow it.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Commands that need only the API client do not pay for the rest."""
    if name != "ClearmlSource":
        raise AttributeError(name)
    from task_agent.clearml.source.source import ClearmlSource

    return ClearmlSource
