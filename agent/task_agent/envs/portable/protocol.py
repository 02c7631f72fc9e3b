"""The requests that the agent sends to the portable program, and its replies. They travel as JSON files."""

import json
import sys
from pathlib import Path
from typing import Any, List, NamedTuple

from .lines import path_of

REQUEST_FILE, REPLY_FILE = "request.json", "reply.json"
# In a request, this stands for the folder that holds the program, which may have been moved to another machine.
BUNDLE_URL = "file://{bundle}"
_MANIFEST_FILE = "manifest.json"


class Plan(NamedTuple):
    """One list of packages to install. Items are lines of a requirements file; paths start at the code's root."""

    lines: "list[str]" = []
    options: "list[str]" = []  # such as --index-url
    own_options: "list[str]" = []  # those that are not the queue's, without their logins
    constraints: "list[str]" = []
    overrides: "list[str]" = []  # replace what any package requires; only uv can do that
    hints: "list[str]" = []  # constraints that are dropped if they conflict
    optional: "list[str]" = []  # left out if they cannot be installed
    late: "list[str]" = []  # built after the rest, without build isolation
    local: "list[str]" = []  # folders and files, whose dependencies go into the base
    dropped: "list[str]" = []  # names to leave out, even as dependencies
    replaced: "dict[str, str]" = {}  # name -> the line to install instead, if another package requires it
    complete: bool = False  # the lines pin every dependency, and override what the packages themselves require
    fall_back_always: bool = False  # to the next plan; otherwise only if this one is specific to another machine
    git_origins: "dict[str, str]" = {}  # the git URL of each checkout that the lines name, by its file URL

    @property
    def requirements(self) -> "list[str]":
        """All the lines that ask for a package, apart from those of `local`."""
        return self.lines + self.late + self.optional

    @property
    def for_layer(self) -> "list[str]":
        """The lines of `local` that are built for each attempt. A wheel file goes into the base instead."""
        return [line for line in self.local if not path_of(line).endswith(".whl")]

    def frozen(self, packages: "list[str]") -> "list[str]":
        """Return the list to record with the task, given the `packages` of the base that holds this plan.

        Without its own options, that list would ask the public index for private names.
        """
        return self.own_options + packages + self.local


class InstallOptions(NamedTuple):
    """How to install. Most fields are the queue's `packages` settings of the same name."""

    installer: str
    index_strategy: str
    uv_arguments: "list[str]"
    pip_arguments: "list[str]"
    build_variables: "dict[str, dict[str, str]]"
    torch_index: str
    on_own_packages: bool  # the interpreter's own packages count as installed
    gpu: bool  # the task will have one
    cuda_version: "str | None"  # None: ask the driver where the program runs
    allow_cpu_torch: bool
    pip_defaults: "dict[str, str]"  # the pip settings of the agent's machine, for an image that names no index


class PythonRequest(NamedTuple):
    """Find an interpreter. The reply is an `Interpreter`."""

    choices: "list[tuple[str, list[str]]]"  # best first: a version or a range, and the version prefixes that meet it
    may_download: bool


class Interpreter(NamedTuple):
    """A Python interpreter, and the packages that it already has."""

    version: str
    executable: str  # outside any virtual environment
    started_as: str  # its sys.executable
    prefix: str
    site: str  # where a virtual environment of this Python keeps its packages, relative to the environment's root
    sites: "list[str]"  # the folders of its own packages
    packages: "list[str]"  # those packages, as `pip freeze` lists them

    @property
    def home(self) -> Path:
        """The folder that the interpreter is installed in."""
        return Path(self.executable).parent.parent


class InstallRequest(NamedTuple):
    """Build the base, or install the repository's own packages into the layer above it. The reply is None."""

    base: str
    layer: str
    code: str  # the root of the task's code
    python: Interpreter
    options: InstallOptions
    plans: List[Plan]  # the second, if any, is the fallback
    link_mode: str  # uv's, for the base
    spare_pip: "str | None"  # the folder of a pip, for an interpreter that has none


class Exports(NamedTuple):
    """The scripts and data files that a layer takes from its base. Tools look for these under sys.prefix."""

    scripts: "dict[str, str]"  # name -> text after the shebang line
    links: "dict[str, str]"  # path in the layer -> target


class BaseManifest(NamedTuple):
    """What a base holds."""

    plan: int  # the index of the plan that was installed
    packages: "list[str]"
    substitutions: "list[str]"
    exports: Exports
    empty: bool  # the interpreter's own packages met the whole plan

    def save(self, base: Path) -> None:
        (base / _MANIFEST_FILE).write_text(json.dumps(self))

    @staticmethod
    def load(base: Path) -> "BaseManifest":
        manifest: BaseManifest = from_json(BaseManifest, json.loads((base / _MANIFEST_FILE).read_text()))
        return manifest


class StandaloneRequest(NamedTuple):
    """Find an interpreter and build both base and layer, with no agent to reply to."""

    python: PythonRequest
    required_python: "tuple[str, list[str]]"  # like one of the choices; any other version is a substitution
    options: InstallOptions
    plans: List[Plan]
    use_as_is: bool  # there is nothing to install
    key: str  # covers all that the agent knows of what decides the base's contents
    max_age_s: "float | None"  # an older base is built again


def from_json(kind: Any, data: Any) -> Any:
    """Convert parsed JSON to `kind`, which is one of the classes here. JSON has them all as plain lists."""
    if hasattr(kind, "_fields"):
        return kind(*map(from_json, kind.__annotations__.values(), data))
    if kind == List[Plan]:
        return [Plan(*item) for item in data]
    return data


class InstallError(Exception):
    """The environment cannot be built. The message and the hint are for the task's owner."""

    def __init__(self, message: str, hint: "str | None" = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class NetworkError(InstallError):
    """An index cannot be reached. That says nothing about the list, so no fallback is tried."""


def say(text: str) -> None:
    """Write an agent message to the task's log."""
    print("task-agent: " + text, file=sys.stderr, flush=True)
