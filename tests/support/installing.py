"""Copies of the agent that are installed apart from the tests' own environment."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from tests.support.agent import COMMAND

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def install_agent(venv, python, *arguments, checkout=ROOT):
    """Install the checkout in a new environment that everyone may read, and return its `task-agent` command.

    `arguments` go to `uv pip install`.
    """
    uv = [find_uv_bin(), "--quiet"]
    options = {"check": True, "env": {**os.environ, "UV_SYSTEM_CERTS": "1"}, "umask": 0o022}
    subprocess.run([*uv, "venv", "--python", python, venv], **options)
    with tempfile.TemporaryDirectory() as scratch:
        # From a copy, because setuptools leaves a build folder whose stale files would get into later wheels.
        leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
        source = shutil.copytree(checkout, Path(scratch, "source"), ignore=leftovers)
        install = [*uv, "pip", "install", "--compile-bytecode", "--python", venv / "bin/python"]
        subprocess.run([*install, source, *arguments], **options)
    return venv / "bin/task-agent"


def command_for(as_user, folder):
    """Return a `task-agent` command that works behind the prefix `as_user`, which changes to another user.

    That is the tests' own, unless it, its interpreter or the checkout lies in a home that is closed to others.
    Then the agent is installed in `folder`, on an interpreter that the user can run.
    """
    if _run_as(as_user, COMMAND, "--version").returncode == 0:
        return COMMAND
    return install_agent(folder, _interpreter_for(as_user), "--constraint", ROOT / "constraints.txt")


def _interpreter_for(as_user):
    supported = SpecifierSet(PROJECT["requires-python"])
    candidates = [os.path.realpath(sys.executable)]
    for folder in ("/usr/bin", "/usr/local/bin", *os.get_exec_path()):
        candidates += [*Path(folder).glob("python3"), *Path(folder).glob("python3.[0-9][0-9]")]
    for python in candidates:
        probe = _run_as(as_user, python, "-c", "import platform; print(platform.python_version())")
        if probe.returncode == 0 and probe.stdout.strip() in supported:
            return python
    pytest.skip(f"needs a Python {supported} that other users can run, such as the system's python3")


def _run_as(as_user, *command):
    # Through `env`, since setpriv itself starts its command while it still has root's capabilities.
    return subprocess.run([*as_user, "env", *command], cwd="/", capture_output=True, text=True, check=False)
