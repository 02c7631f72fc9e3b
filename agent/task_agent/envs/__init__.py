"""A task's Python and packages: a sealed base that tasks share, and a thin layer for each attempt."""

from task_agent.envs import bases
from task_agent.envs.bases import release
from task_agent.envs.bundling import bundle
from task_agent.envs.context import Mount, Runner
from task_agent.envs.preparing import Environment, prepare, wants_nothing
from task_agent.envs.program import uv_path
from task_agent.envs.requirements import Wanted, parse

__all__ = [
    "Environment",
    "Mount",
    "Runner",
    "Wanted",
    "bases",
    "bundle",
    "parse",
    "prepare",
    "release",
    "uv_path",
    "wants_nothing",
]
