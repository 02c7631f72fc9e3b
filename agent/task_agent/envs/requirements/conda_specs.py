"""Conda's package specifications, such as `numpy=2.1` or `conda-forge::python>=3.11`."""

import re
from collections.abc import Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet

from task_agent.model.errors import InvalidSpec

_SPEC = re.compile(r"(?:[^\s\[]+::)?(\w[\w.-]*)\s*([=<>!~\s\[].*)?")

InstalledPackages = Mapping[str, tuple[str, str]]  # version and build, by name


def spec_name(spec: str) -> str:
    """Return the name of the spec's package. Raise InvalidSpec for anything that conda could take for an option."""
    match = _SPEC.fullmatch(spec)
    if not match or not spec.isprintable() or spec.startswith("-"):
        raise InvalidSpec(f"{spec!r} is not a conda package", "write it as conda takes it, such as numpy=2.1")
    return match[1].lower()


def spec_version(spec: str) -> str:
    """Return all that follows the name, with its operator."""
    match = _SPEC.fullmatch(spec)
    return (match[2] or "").strip() if match else ""


def is_pinned(spec: str) -> bool:
    return spec_version(spec).startswith("=") and "*" not in spec


def is_installed(spec: str, packages: InstalledPackages) -> bool:
    """Return whether the packages meet the spec. False too if it has more than a version, a range or an exact build."""
    if spec_name(spec) not in packages:
        return False
    (version, build), wanted = packages[spec_name(spec)], spec_version(spec)
    if wanted in ("", f"=={version}", f"={version}", f"={version}={build}"):
        return True
    with suppress(ValueError):
        return SpecifierSet(re.sub(r"^=([\d.]*\d)(\.?\*)?$", r"==\1.*", wanted)).contains(version, prereleases=True)
    return False
