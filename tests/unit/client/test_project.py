"""How much history goes with a snapshot."""

import os

import pytest

from task_agent.client import project
from task_agent.model.task import Snapshot
from tests.rigs.git import Repo


@pytest.mark.parametrize("packed", [False, True])
def test_a_large_history_is_left_out(tmp_path, monkeypatch, packed):
    repo = Repo(tmp_path / "repo", {"f.py": ""})

    def shallow():
        return (
            project.ProjectHistory(project.find_project(repo.path, os.environ))
            .add_to(Snapshot("store", "tree"))
            .shallow
        )

    monkeypatch.setattr(project, "MAX_HISTORY_BYTES", 1 << 20)
    assert shallow() == ()
    repo.commit({"data.bin": os.urandom(2 << 20)})
    repo.commit({"data.bin": ""})
    if packed:
        repo.git("gc")
    assert shallow() == (repo.head,)
