"""Read and activate a conda environment, without running conda."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from task_agent.backend import Setup

_ACTIVATE = 'for script; do . "$script"; done >&2; exec env -0'
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")


def installed(prefix: Path) -> dict[str, tuple[str, str]]:
    """Return the version and build of each package, by name."""
    records = (record.stem.rsplit("-", 2) for record in prefix.glob("conda-meta/*-*-*.json"))
    return {name: (version, build) for name, version, build in sorted(records)}


def identity(prefix: Path) -> list[tuple[str, int]]:
    """Return a value that changes whenever conda or pip installs or removes something there."""
    folders = [prefix / "conda-meta", *prefix.glob("lib/python*/site-packages")]
    return sorted((str(folder), folder.stat().st_mtime_ns) for folder in folders)


def is_prefix(path: Path) -> bool:
    return (path / "conda-meta").is_dir()


def activate(prefix: Path, environment: Mapping[str, str], setup: Setup) -> dict[str, str]:
    """Return the variables that `conda activate` would set or change in `environment`."""
    variables = {
        "CONDA_PREFIX": str(prefix),
        "CONDA_DEFAULT_ENV": str(prefix),
        "PATH": f"{prefix}/bin:{environment.get('PATH', os.defpath)}",
    }
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        variables.update(json.loads(file.read_bytes()))
    with suppress(FileNotFoundError):  # from `conda env config vars set`
        variables.update(json.loads((prefix / "conda-meta/state").read_bytes()).get("env_vars", {}))
    scripts = sorted(prefix.glob("etc/conda/activate.d/*.sh"))
    if scripts:
        given = {**environment, **variables}
        argv = [shutil.which("bash") or "/bin/sh", "-c", _ACTIVATE, "activate", *map(str, scripts)]
        for item in os.fsdecode(setup.run(argv, env=given, capture=True).stdout).split("\0")[:-1]:
            name, _, value = item.partition("=")
            if value != given.get(name) and name not in _SHELL_VARIABLES:
                variables[name] = value
    return variables
