"""The example backend as the first release documented it, which backends in other packages have copied."""

import subprocess
import sys

import pytest

from tests.support.installing import ROOT
from tests.support.released import FORMAT_1


def test_it_passes_the_contract_suite_unchanged(tmp_path):
    for name in ("task_agent_niced.py", "test_contract.py"):
        shown = subprocess.run(
            ["git", "show", f"{FORMAT_1}:examples/niced-backend/{name}"], cwd=ROOT, capture_output=True
        )
        if shown.returncode:
            pytest.skip(f"needs a git clone that has commit {FORMAT_1}")
        (tmp_path / name).write_bytes(shown.stdout)
    metadata = tmp_path / "task_agent_niced-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: task-agent-niced\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[task_agent.backends]\nniced = task_agent_niced:NicedBackend\n")
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "tmp", "test_contract.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
