"""Install a list that was frozen in another environment, and may name that one's paths and builds."""

import os
import re
from urllib.parse import unquote, urlsplit

from ..dists import Distribution
from ..lines import name_of, without_options
from ..protocol import Plan
from .uv_or_pip import ListRefused

_PLATFORM = re.compile(
    r"no wheels with a matching|has a wheel for the current platform|not a supported wheel on this platform"
    r"|wheel is compatible with|dependency is incompatible with the current platform"
    r"|does not satisfy Python|requires a different Python"
    r"|Failed to (download and )?build|subprocess-exited-with-error"
    r"|(no version of|No matching distribution found for) \S+==\S+\+"  # a vendor's or a distribution's own build
)


class MissingPath(ListRefused):
    """The list names a file or a folder that is not here."""


def is_machine_specific(refusal: ListRefused) -> bool:
    """Return whether the list failed on a path or a build that only the machine that froze it has."""
    # When pip refuses a list after uv has, only uv has said why.
    refusals = [one for one in (refusal, refusal.__cause__) if isinstance(one, ListRefused)]
    return isinstance(refusal, MissingPath) or any(_PLATFORM.search(" ".join(one.output.split())) for one in refusals)


def check_paths(plan: Plan, below: "dict[str, Distribution]") -> Plan:
    """Check the paths that the agent's machine lacks, now that we are where the task runs, such as in its image.

    A package that was installed `below` from that very path meets the line. No other package of its name does.
    """
    uses_index = "--no-index" not in plan.options
    for option in plan.options:
        name, _, folder = option.partition(" ")
        # pip would skip it, and take the packages of the same names from the index.
        if uses_index and name == "--find-links" and folder.startswith(".") and not os.path.exists(folder):
            hint = "check the path, and that git does not ignore the folder"
            raise MissingPath(f"the list has {option}, and there is no such folder in the task's code", hint)
    lines = []
    for line in plan.lines:
        path = _file_in(line)
        if path and not os.path.exists(path):
            dist = _installed_from(path, below)
            if dist:
                line = f"{dist.name}=={dist.version}"
            elif " ; " not in line:  # the installer knows whether a marker holds
                hint = "put it in the task's code and name it as ./PATH, or give its URL or a version from an index"
                raise MissingPath(f"the list names {path}, and there is no such file or folder here", hint)
        lines.append(line)
    return plan._replace(lines=lines)


def path_lines(plan: Plan, installed: "dict[str, Distribution]") -> "dict[str, str]":
    """Return the lines that name a path, by package. Frozen as pins, they would send a clone to the index."""
    found = ((_installed_from(_file_in(line), installed), line) for line in plan.lines if _file_in(line))
    return {dist.name: line for dist, line in found if dist}


def without_met_pins(plan: Plan, below: "dict[str, Distribution]") -> Plan:
    """Turn the pins that the packages `below` already meet into constraints.

    An image's packages often disagree with each other, so a list frozen in it cannot be resolved as a whole. A package
    that depends on one which the list changes stays in, and is checked against it.
    """
    pins = {f"{dist.name}=={dist.version}": dist for dist in below.values()}
    changed = {name_of(line) for line in plan.lines + plan.optional if line not in pins}
    met = [line for line in plan.lines if line in pins and changed.isdisjoint(map(name_of, pins[line].requires()))]
    lines = [line for line in plan.lines if line not in met]
    return plan._replace(lines=lines, constraints=plan.constraints + list(map(without_options, met)))


def _file_in(line: str) -> str:
    """Return the path of the `file:` URL in a requirement line. It is empty if there is none."""
    url = re.match(r"(?:[^;@:]*@ )?(file://\S+)", line)
    return os.path.normpath(unquote(urlsplit(url.group(1)).path)) if url else ""


def _installed_from(path: str, installed: "dict[str, Distribution]") -> "Distribution | None":
    return next((dist for dist in installed.values() if _file_in(dist.origin().get("url", "")) == path), None)
