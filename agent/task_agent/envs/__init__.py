"""A task's Python and packages: a sealed base that tasks share, and a thin layer for each attempt."""

from task_agent.envs.bundles import write_bundle
from task_agent.envs.cache.integrity import flush, private_view, release
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.environment import Environment, has_requirements, prepare
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.node.cache.uv import uv_path

__all__ = [
    "ContainerRunner",
    "Environment",
    "Mount",
    "cache_key",
    "flush",
    "has_requirements",
    "memoize",
    "prepare",
    "private_view",
    "release",
    "uv_path",
    "write_bundle",
]
