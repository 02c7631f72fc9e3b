import pytest

from task_agent.backend.suite import BackendContract
from task_agent.model.settings import QueueSettings


class TestNiced(BackendContract):
    @pytest.fixture
    def queue(self):
        return QueueSettings(name="contract", backend="niced", sections={"niced": {"level": 1}})
