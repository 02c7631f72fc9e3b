"""The `packages` section of a queue."""

import re
from typing import Literal

from task_agent.model.base import Section
from task_agent.model.units import Seconds

PackageSource = Literal[
    "auto",
    "project",  # a lock file or pyproject.toml comes before the task's recorded list
    "repository",  # the task's recorded list is ignored
    "original",  # the recorded list as it was before an agent froze it
    "script",
    "uv.lock",
    "poetry.lock",
    "pylock.toml",
    "requirements.txt",
    "pyproject.toml",
    "none",  # nothing is installed: the task gets the interpreter's own packages
]


class PackageSettings(Section, frozen=True):
    """How a queue's tasks get their Python and their packages. docs/environments.md describes each key."""

    source: PackageSource = "auto"
    extras: tuple[str, ...] = ()  # of the project, where a lock file or pyproject.toml is the source
    groups: tuple[str, ...] = ()  # its dependency groups, likewise
    add: tuple[str, ...] = ()  # requirement lines; a task's own line for the same name wins
    replace: dict[str, str] = {}  # name -> requirement line
    drop: tuple[str, ...] = ()
    optional: tuple[str, ...] = ("pygobject",)  # left out if they cannot be installed
    build_last: tuple[str, ...] = ("apex", "flash-attn", "horovod")  # after the rest, without build isolation
    build_variables: dict[str, dict[str, str]] = {}  # name -> variables for its build
    refresh_s: Seconds = 24 * 3600.0  # after which unpinned names are resolved again

    python: str = ""  # a version or an interpreter's path, for tasks that name none
    python_mismatch: Literal["fail", "fallback", "ignore"] = "fail"  # fallback: if it is missing; ignore: always
    python_downloads: bool = True
    system_packages: bool | None = None  # use the interpreter's own packages; None: only in an image
    private_view: Literal["auto", "always", "never"] = "auto"  # always: also where a user namespace takes rights away

    installer: Literal["auto", "uv", "pip"] = "auto"
    index_url: str = ""
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    index_strategy: Literal["auto", "first-index", "unsafe-first-match", "unsafe-best-match"] = "auto"
    uv_arguments: tuple[str, ...] = ()  # for `uv pip install`
    pip_arguments: tuple[str, ...] = ()  # for `pip install`; with these, `auto` means pip

    torch_index: str = "auto"  # "none", or a URL in which {flavour} stands for cu121, cpu or rocm6.2
    cuda_version: str = ""  # "12.1"; by default the driver's
    allow_cpu_torch: bool = False  # on a GPU worker

    def __post_init__(self) -> None:
        if self.cuda_version and not re.fullmatch(r"\d+\.\d+", self.cuda_version):
            raise ValueError(f'cuda_version is {self.cuda_version!r}; write it as "12.1"')
        if self.torch_index not in ("auto", "none") and "{flavour}" not in self.torch_index:
            raise ValueError('torch_index must be "auto", "none", or a URL that holds {flavour}')
