"""Runs tasks in containers on Podman."""

from typing import Any

from task_agent.backend import Backend
from task_agent_backends.containers.options import EngineOptions


class PodmanBackend(Backend[EngineOptions, Any]):
    Options = EngineOptions
    runs_images = True
