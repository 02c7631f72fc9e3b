"""Runs tasks in containers on Docker."""

from typing import Any

from task_agent.backend import Backend
from task_agent_backends.containers.options import EngineOptions


class DockerBackend(Backend[EngineOptions, Any]):
    Options = EngineOptions
    runs_images = True
