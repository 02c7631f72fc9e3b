"""A task's Python and packages: a sealed base that tasks share, and a thin layer for each attempt."""

from task_agent.envs.bundles import bundle
from task_agent.envs.cache.integrity import View, flush, release, view_of
from task_agent.envs.environment import Environment, prepare, wants_nothing
from task_agent.envs.install.runner import Mount, Runner
from task_agent.node.cache.uv import uv_path

__all__ = [
    "Environment",
    "Mount",
    "Runner",
    "View",
    "bundle",
    "flush",
    "prepare",
    "release",
    "uv_path",
    "view_of",
    "wants_nothing",
]
