"""Creating the backend that a queue's settings name."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from task_agent.backend.contract import Backend, BackendContext
from task_agent.model.settings import QueueSettings
from task_agent.node.paths import Paths
from task_agent.plugins import load_plugin


def make_backend(queue: QueueSettings, paths: Paths, wake: Callable[[], None] = lambda: None) -> Backend[Any, Any]:
    kind: type[Backend[Any, Any]] = load_plugin("backend", queue.backend)
    options = msgspec.convert(queue.sections.get(queue.backend, {}), kind.Options)
    return kind(options, BackendContext(queue.backend, paths, agent_id(paths), wake))


def agent_id(paths: Paths) -> str:
    """Return this state folder's id, creating it on first use. It is kept in a symlink, as making one is atomic."""
    link = paths.internal / "agent-id"
    with suppress(FileExistsError):
        link.symlink_to(os.urandom(5).hex())
    return os.readlink(link)
