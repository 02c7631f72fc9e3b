"""State that a release wrote must open whole in every later one. Add an archive for each format; change none."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from task_agent.dispatcher.store import FORMAT_VERSION


def unpack(agent, version):
    """A machine that lost power while task 3 ran."""
    agent.state.mkdir()
    archive = Path(__file__).parents[1] / f"data/state-format-{version}.tar.gz"
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", agent.state], check=True)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_opens_whole(agent, version):
    unpack(agent, version)
    agent("wait", 3, 4)
    tasks = [(task["name"], task["reason"], task["exit_code"], task["attempts"]) for task in agent.json("ls")]
    assert tasks == [
        ("train.py good", "success", 0, 1),
        ("train.py bad", "exit-code", 3, 2),
        ("train.py long", "success", 0, 2),
        ("train.py later", "success", 0, 1),
        ("train.py never", "aborted", None, 0),
    ]
    assert agent.log(1) == f"epoch 1 good {'*' * 16}\n"
    assert (agent.state / "tasks/1/1/code/model.pt").read_text() == "weights"
    assert [attempt["reason"] for attempt in agent.show(3)["history"]] == ["interrupted", "success"]
    assert agent.submit("true") == "6"


def test_a_newer_format_is_refused_untouched(agent):
    unpack(agent, 1)
    with closing(sqlite3.connect(database := agent.state / "internal/tasks.db")) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = database.read_bytes()
    for command in (["daemon"], ["ls"], ["run", "true"]):
        assert "install the newer task-agent" in agent(*command, code=1).stderr
    assert database.read_bytes() == before
