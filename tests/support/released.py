"""The released agent, built from this repository's history, and an upgrade from it while a task runs."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.installing import ROOT, install_agent
from tests.support.rigs import cached

FORMAT_1 = "bee4dca"
SECRET = "CANARY123456"
SPANS_THE_UPGRADE = """\
import os, sys, time
print("begun", os.environ["HF_TOKEN"])
open("early.pt", "w").write("early")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
for path in ("late.pt", os.environ["TASK_AGENT_OUTPUT_DIR"] + "/late.pt"):
    open(path, "w").write("late")
print("ended")
"""


def released_command():
    """The `task-agent` command of the release that wrote stored format 1."""
    if subprocess.run(["git", "cat-file", "-e", FORMAT_1], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs a git clone that has commit {FORMAT_1}")

    def build(folder):
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.run(["git", "archive", FORMAT_1], cwd=ROOT, capture_output=True, check=True)
            subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
            arguments = ["kubernetes", "--constraint", Path(source, "constraints.txt")]
            install_agent(folder / "venv", sys.executable, *arguments, checkout=source)

    return cached("released", (FORMAT_1, Path(sys.executable).resolve()), build) / "venv/bin/task-agent"


@contextmanager
def on_the_release(agent):
    """Within this, `agent` is the released one. Its daemon is stopped at the end, as an upgrade does."""
    current, agent.command = agent.command, released_command()
    yield
    agent("daemon", "--stop")
    agent.command = current


def check_upgrade_while_running(agent, gate, *options):
    """`gate` is a path that does not exist yet, and that the task can see."""
    agent.write("train.py", SPANS_THE_UPGRADE)
    with on_the_release(agent):
        task = agent.submit("--env", f"HF_TOKEN={SECRET}", *options, "train.py", gate)
        agent.wait_for_output(task, "begun")
    agent("daemon", "--detached")
    gate.touch()
    ended = agent.wait(task)
    assert (ended["state"], ended["attempts"]) == ("completed", 1), agent("logs", task)
    assert agent.log(task) == f"begun {'*' * len(SECRET)}\nended\n"
    tree = agent.state / "tasks" / task
    written = {str(Path(path).relative_to(tree)): Path(path).read_text() for path in ended["outputs"]}
    assert written == {"output/late.pt": "late", "1/code/early.pt": "early", "1/code/late.pt": "late"}
