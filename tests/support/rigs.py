"""What real components need, and the slow downloads that runs of the tests share."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

CACHE = Path(os.environ.get("TASK_AGENT_TEST_CACHE") or f"/var/tmp/task-agent-tests-{os.getuid()}")
NETWORK = os.readlink("/proc/thread-self/ns/net")
os.environ["PATH"] += ":/usr/sbin:/sbin"


def needs(*programs, root=False):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}, which .ci/run installs")
    if root and os.geteuid() != 0:
        pytest.skip("needs root")


def cached(name, recipe, build):
    """A folder that `build(folder)` fills once for each `recipe`, whoever asks and however many do at once."""
    # Also when it is cached already, or the mistake would show only on a new machine.
    assert os.readlink("/proc/thread-self/ns/net") == NETWORK, "ask for it before entering a private network"
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    ready = Path(f"{folder}.ready")
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ready.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            ready.touch()
    return folder


def debian_root():
    """A minimal Debian 12 with Python. Copy it before changing it."""
    needs("debootstrap", root=True)
    recipe = ["debootstrap", "--variant=minbase", "--include=python3", "bookworm"]

    def build(folder):
        subprocess.run([*recipe, folder], check=True, capture_output=True)
        for archive in folder.glob("var/cache/apt/archives/*.deb"):
            archive.unlink()

    return cached("debian", recipe, build)


def python_tools(name, *requirements, python=sys.executable):
    """A virtual environment with pip and these packages, apart from the agent's own."""

    def build(folder):
        env = {**os.environ, "UV_SYSTEM_CERTS": "1"}
        subprocess.run([find_uv_bin(), "venv", "-q", "--python", python, folder], check=True, env=env)
        install = [find_uv_bin(), "pip", "install", "-q", "--compile-bytecode", "--python", folder / "bin/python"]
        subprocess.run([*install, "pip", *requirements], check=True, env=env)

    return cached(name, (os.path.realpath(python), requirements), build)


def conda_tools(name, *packages):
    """A prefix with these programs from conda-forge."""
    needs("micromamba")

    def build(folder):
        folder.rmdir()
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)

    return cached(name, packages, build)
