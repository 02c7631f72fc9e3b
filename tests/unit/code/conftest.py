import pytest

from tests.rigs.git import Checkouts, Repo


@pytest.fixture
def checkout(tmp_path):
    return Checkouts(tmp_path)


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def repo(served):
    return Repo(served / "team/r.git", {"f.py": "x=1\n", "src/g.py": "a\nb\nc\n\n\n"})
