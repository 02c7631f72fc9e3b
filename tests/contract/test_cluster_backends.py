import pytest

from task_agent.model.settings import QueueSettings
from tests.contract.shipped import ShippedBackendContract
from tests.rigs.kubernetes import IMAGE, Kubernetes
from tests.rigs.slurm import Slurm
from tests.support.netns import entered


@pytest.mark.xdist_group("kubernetes")
class TestKubernetes(ShippedBackendContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with Kubernetes() as cluster:
            yield cluster

    @pytest.fixture
    def queue(self, cluster):
        section = {"kubeconfig": str(cluster.kubeconfig), "image": IMAGE}
        with entered(cluster.network.path):
            yield QueueSettings(name="contract", backend="kubernetes", sections={"kubernetes": section})


@pytest.mark.xdist_group("slurm")
class TestSlurm(ShippedBackendContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with Slurm() as cluster:
            yield cluster

    @pytest.fixture
    def queue(self, cluster, monkeypatch):
        monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
        with entered(cluster.network.path):
            yield QueueSettings(name="contract", backend="slurm", sections={"slurm": {"poll": 2}})
