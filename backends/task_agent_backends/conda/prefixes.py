"""Reading a conda environment, without running conda."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import SpecifierSet

from task_agent.backend.setup import Setup
from task_agent_backends.conda.lists import name_of, version_of

_ACTIVATE = 'for script; do . "$script"; done >&2; exec env -0'
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


def installed(prefix: Path) -> dict[str, tuple[str, str]]:
    """Version and build, by name."""
    records = (record.stem.rsplit("-", 2) for record in prefix.glob("conda-meta/*-*-*.json"))
    return {name: (version, build) for name, version, build in sorted(records)}


def identity(prefix: Path) -> list[tuple[str, int]]:
    """Changes when conda or pip installs or removes something."""
    folders = [prefix / "conda-meta", *prefix.glob("lib/python*/site-packages")]
    return sorted((str(folder), folder.stat().st_mtime_ns) for folder in folders)


def satisfies(packages: Mapping[str, tuple[str, str]], spec: str) -> bool:
    """False too where the spec takes more of conda's grammar than names, versions, ranges and exact builds."""
    if name_of(spec) not in packages:
        return False
    (version, build), wanted = packages[name_of(spec)], version_of(spec)
    if wanted in ("", f"=={version}", f"={version}", f"={version}={build}"):
        return True
    with suppress(ValueError):
        return SpecifierSet(re.sub(r"^=([\d.]*\d)(\.?\*)?$", r"==\1.*", wanted)).contains(version, prereleases=True)
    return False


def activate(prefix: Path, environment: Mapping[str, str], setup: Setup) -> dict[str, str]:
    """The variables that `conda activate` would set or change."""
    variables = {
        "CONDA_PREFIX": str(prefix),
        "CONDA_DEFAULT_ENV": str(prefix),
        "PATH": f"{prefix}/bin:{environment.get('PATH', os.defpath)}",
    }
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        variables.update(json.loads(file.read_bytes()))
    with suppress(FileNotFoundError):  # from `conda env config vars set`
        variables.update(json.loads((prefix / "conda-meta/state").read_bytes()).get("env_vars", {}))
    if scripts := sorted(prefix.glob("etc/conda/activate.d/*.sh")):
        given = {**environment, **variables}
        argv = [shutil.which("bash") or "/bin/sh", "-c", _ACTIVATE, "activate", *map(str, scripts)]
        for item in os.fsdecode(setup.run(argv, env=given, capture=True).stdout).split("\0")[:-1]:
            name, _, value = item.partition("=")
            if value != given.get(name) and name not in _OF_THE_SHELL:
                variables[name] = value
    return variables
