import pytest

from task_agent.backend.suite import BackendContract
from task_agent.model.settings import QueueSettings
from task_agent.node.paths import Paths
from tests.support.rigs import needs

pytestmark = pytest.mark.xdist_group("conda")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


class TestConda(BackendContract):
    @pytest.fixture
    def paths(self, tmp_path, cache):
        return Paths(tmp_path / "config", tmp_path / "state", cache)

    @pytest.fixture
    def queue(self):
        needs("micromamba")
        return QueueSettings(name="contract", backend="conda")
