"""The lower bounds in pyproject.toml are true."""

import json
import subprocess
import sys

import pytest

from tests.support.agent import Agent
from tests.support.installing import PROJECT, install_agent
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("lowest")

# Their oldest releases have no wheels for newer Pythons. There, the oldest one that has is taken.
COMPILED = ("msgspec", "psutil", "pyyaml", "pyzmq", "setproctitle", "tornado")
IMPORT_ALL = """
import importlib, pkgutil, task_agent, task_agent_backends
for package in (task_agent, task_agent_backends):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__") and ".inside." not in module.name:  # programs, not modules
            importlib.import_module(module.name)
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """The agent with the oldest version that it allows of each of its own dependencies."""
    extras = [requirement for group in PROJECT["optional-dependencies"].values() for requirement in group]
    direct = [*PROJECT["dependencies"], *extras]
    venv = tmp_path_factory.mktemp("lowest") / "venv"
    wheels_only = [f"--only-binary={name}" for name in COMPILED]
    return install_agent(venv, sys.executable, "--resolution=lowest-direct", *wheels_only, *direct)


def test_every_module_can_be_imported(command):
    subprocess.run([command.with_name("python"), "-c", IMPORT_ALL], cwd=command.parent, check=True)


def test_a_task_runs_and_the_commands_answer(command, tmp_path):
    with Agent(tmp_path, command=command) as agent:
        build_wheel(agent.wheels, "needed", "1.2")
        agent.write("requirements.txt", "needed\n")
        agent.write("train.py", "import needed\nprint(needed.VERSION)\n")
        assert agent("run", "train.py").stdout == "1.2\n"
        assert agent.show(1)["state"] == "completed"
        assert "train.py" in agent("ls").stdout
        assert json.loads(agent("status", "--json").stdout)["queues"]
        for arguments in (["show", 1], ["status"], ["config"], ["cache"], ["reload"], ["--help"]):
            assert "Traceback" not in agent(*arguments).stderr
