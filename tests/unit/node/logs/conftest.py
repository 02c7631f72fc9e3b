"""An attempt's folder to write logs in."""

import pytest

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths


@pytest.fixture
def folder(tmp_path):
    folder = AttemptFolder.of(Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache"), "1.1")
    folder.create()
    return folder
