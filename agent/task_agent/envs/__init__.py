"""Give a task its Python and packages: a sealed base that tasks share, and a thin layer for each attempt.

This module is the public API for backends, which import none of the submodules.

- A backend that runs tasks on this machine's file system calls `prepare`, runs the command in the `Environment` and
  its `private_view`, and calls `release` in its `destroy`. To build in a container, it passes a `ContainerRunner`.
- One whose tasks run elsewhere calls `write_bundle`, and runs the bundle there.
- One that puts a conda environment beneath the packages also uses `conda_lists` and `obtain_prefix`.

The subpackages are the stages from a project's files to a ready environment: `requirements`, `plan`, `install` and
`cache`. The work that must happen on the task's own interpreter is done by the program in `portable`.
"""

from task_agent.envs.bundles import write_bundle
from task_agent.envs.cache.integrity import release
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.cache.prefixes import obtain_prefix
from task_agent.envs.cache.views import private_view
from task_agent.envs.environment import Environment, has_requirements, prepare
from task_agent.envs.errors import DamagedDownloads, IndexUnreachable
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.machine import cuda_version
from task_agent.envs.plan.conda import conda_lists
from task_agent.envs.portable.cache.bases import Base
from task_agent.envs.requirements.conda_selection import CondaList
from task_agent.node.cache.uv import uv_path

__all__ = [
    "Base",
    "CondaList",
    "ContainerRunner",
    "DamagedDownloads",
    "Environment",
    "IndexUnreachable",
    "Mount",
    "cache_key",
    "conda_lists",
    "cuda_version",
    "has_requirements",
    "memoize",
    "obtain_prefix",
    "prepare",
    "private_view",
    "release",
    "uv_path",
    "write_bundle",
]
