"""Quick commands import only what they use, and the client library needs no command line."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from task_agent import client

SLOW = (
    *(f"task_agent.{name}" for name in ("backend", "clearml", "config", "dispatcher", "envs", "supervisor", "worker")),
    *("asyncio", "circus", "concurrent", "psutil", "pyhocon", "requests", "rich", "sqlite3", "tempfile", "tornado"),
    *("dataclasses", "logging", "task_agent_backends"),
)
ONLY_FOR_SUBMIT = ("task_agent.code", "hashlib", "subprocess")


def within(modules, packages):
    return sorted(name for name in modules if any(f"{name}.".startswith(f"{package}.") for package in packages))


def test_quick_commands_import_nothing_slow(agent):
    agent("daemon", "--detached")
    environment = {**agent.env, "PYTHONPROFILEIMPORTTIME": "1"}
    for command in (["submit", "true"], ["ls"], ["status"], ["show", "1"], ["logs", "1"], ["abort", "1"]):
        imported = re.findall(r"^import time:.*\| +(\S+)$", agent(*command, env=environment).stderr, re.MULTILINE)
        assert "task_agent.protocol.connection" in imported
        assert within(imported, SLOW if command[0] == "submit" else SLOW + ONLY_FOR_SUBMIT) == [], command


def test_the_client_library_does_not_import_the_command_line():
    modules = [f"task_agent.client.{file.stem}" for file in Path(client.__file__).parent.glob("[a-z]*.py")]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert within(imported, ("click", "rich", "task_agent.cli")) == []


@pytest.mark.parametrize("call", [r"\bprint\(", r"sys\.(stdout|stderr|exit)", r"signal\.signal\(", r"\b(get)?cwd\(\)"])
def test_the_client_library_leaves_the_process_to_its_caller(call):
    assert [file.name for file in Path(client.__file__).parent.glob("*.py") if re.search(call, file.read_text())] == []
