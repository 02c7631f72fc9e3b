import pytest

from task_agent.backend.suite import BackendContract
from task_agent.host.paths import Paths
from task_agent.model.settings import QueueSettings
from tests.rigs.engines import Docker, Podman

pytestmark = pytest.mark.xdist_group("engine-contract")


@pytest.fixture(scope="module", params=[Docker, Podman])
def engine(request):
    with request.param() as engine:
        yield engine
        assert engine.containers() == []


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


class TestEngine(BackendContract):
    @pytest.fixture
    def paths(self, tmp_path, cache):
        return Paths(tmp_path / "config", tmp_path / "state", cache)

    @pytest.fixture
    def queue(self, engine):
        section = {"host": engine.host, "image": engine.base()}
        return QueueSettings(name="contract", backend=engine.backend, sections={engine.backend: section})
