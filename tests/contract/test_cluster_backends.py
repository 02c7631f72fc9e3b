import subprocess

import pytest

from task_agent.model.settings import QueueSettings
from tests.contract.shipped import ImageBackendContract, ShippedBackendContract
from tests.rigs.kubernetes import IMAGE, Kubernetes
from tests.rigs.slurm import Slurm
from tests.support.netns import entered


@pytest.mark.xdist_group("kubernetes")
class TestKubernetes(ImageBackendContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with Kubernetes() as cluster:
            yield cluster

    def stop_from_outside(self, bench, handle, token):
        self.kubernetes.kubectl("delete", "pods", "--all", "--wait=false")

    @pytest.fixture
    def queue(self, cluster):
        self.kubernetes = cluster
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

    def stop_from_outside(self, bench, handle, token):
        subprocess.run(["scancel", handle.state["id"]], check=True)

    @pytest.fixture
    def queue(self, cluster, monkeypatch):
        monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
        with entered(cluster.network.path):
            yield QueueSettings(name="contract", backend="slurm", sections={"slurm": {"poll": 2}})
