import pytest

from tests.rigs.environments import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
