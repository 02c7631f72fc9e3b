"""docs/backends.md is enough to write a backend."""

import re

import task_agent.backend
from tests.support.installing import ROOT

GUIDE = (ROOT / "docs/backends.md").read_text()


def test_the_guide_shows_the_whole_example():
    for name in ("task_agent_niced.py", "test_contract.py", "pyproject.toml"):
        assert (ROOT / "examples/niced-backend" / name).read_text() in GUIDE


def test_the_guide_names_everything_that_is_public():
    assert [name for name in task_agent.backend.__all__ if not re.search(rf"`{name}\b", GUIDE)] == []
