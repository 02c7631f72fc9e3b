"""What the program is told, and how it answers. All of it travels as JSON."""

import re
import sys
from typing import NamedTuple

IN_BUNDLE = "file://{bundle}"  # in a plan: the folder that holds the program, wherever that is by then


class Plan(NamedTuple):
    """One list of packages. Every item is a line of a requirements file; paths are relative to the code's root."""

    lines: "list[str]" = []
    options: "list[str]" = []
    constraints: "list[str]" = []
    overrides: "list[str]" = []  # in place of what any package asks for; only uv can do that
    hints: "list[str]" = []  # constraints that give way if they conflict
    optional: "list[str]" = []
    late: "list[str]" = []  # built after the rest, without isolation
    local: "list[str]" = []  # folders and files, whose dependencies go into the base
    dropped: "list[str]" = []  # names to leave out, even as dependencies
    replaced: "dict[str, str]" = {}  # name -> the line to install instead, if another package needs it
    complete: bool = False  # the lines pin every dependency, so what the packages themselves ask for gives way
    fall_back_always: bool = False  # to the next plan; else only for an obstacle of the machine that froze this one

    @property
    def for_layer(self) -> "list[str]":
        """Those of `local` that are built for each attempt. A wheel file stays in the base."""
        return [line for line in self.local if not path_of(line).endswith(".whl")]


class InstallOptions(NamedTuple):
    """How to install: the queue's settings, and the worker's GPU."""

    installer: str
    index_strategy: str
    uv_arguments: "list[str]"
    pip_arguments: "list[str]"
    build_variables: "dict[str, dict[str, str]]"
    torch_index: str
    gpu: bool
    cuda_version: str  # empty: ask the driver
    allow_cpu_torch: bool
    defaults: "dict[str, str]"  # the pip settings of the agent's machine, for a place that names no index itself


class Interpreter(NamedTuple):
    version: str
    executable: str  # outside any virtual environment
    started_as: str
    prefix: str
    site: str  # where a virtual environment keeps its packages, relative to its root
    sites: "list[str]"  # the folders of its own packages
    packages: "list[str]"  # those, frozen


class Exports(NamedTuple):
    """What a layer takes from below besides importable code. Tools look for these under sys.prefix."""

    scripts: "dict[str, str]"  # name -> text after the first line
    links: "dict[str, str]"  # path below the root -> target


class BaseManifest(NamedTuple):
    plan: int  # which of the plans it holds
    packages: "list[str]"
    substitutions: "list[str]"
    exports: Exports
    empty: bool  # what is below had everything


class InstallError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class NetworkError(InstallError):
    """Says nothing about the list, so nothing else is tried in its place."""


def say(text: str) -> None:
    print("task-agent: " + text, file=sys.stderr, flush=True)


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(line: str) -> str:
    """The package that a requirement line names; empty for a path or a bare URL."""
    match = re.match(r"([A-Za-z0-9][\w.-]*)\s*($|[\s\[=<>!~@;])", line)
    return canonical(match.group(1)) if match else ""


def path_of(line: str) -> str:
    """The folder or file that a requirement line names, if any."""
    match = re.match(r"(?:-e )?([./][^;[]*)", bare(line))
    return match.group(1).strip() if match else ""


def bare(line: str) -> str:
    """Without its hashes and other options."""
    return line.partition(" --")[0]
