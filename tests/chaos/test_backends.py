"""A short storm on each other backend, with both sources. Their GPUs are make-believe, so none are asked for."""

import json
import os
from contextlib import closing

import pytest

from tests.chaos.storm import Storm
from tests.rigs.clearml import Clearml
from tests.rigs.clearml_server import StandIn
from tests.rigs.engines import Docker, Podman
from tests.rigs.kubernetes import IMAGE, NODE_ADDRESS, Kubernetes
from tests.rigs.slurm import Slurm
from tests.support.netns import entered
from tests.support.rigs import needs

KILLS = int(os.environ.get("CHAOS_KILLS", 15))


def rage(agent, network, backend, **server_options):
    with entered(network.path):
        server = StandIn(**server_options)
    with closing(server):
        agent.prefix = network.prefix
        storm = Storm(agent, Clearml(server), seed=2, backend=backend, gpus=False)
        assert storm.rage(KILLS, at_least=6, has_shims=False) == []
    agent.kill_all()


def witnessed(agent):
    return json.dumps([f"--volume={agent.root}/witness:{agent.root}/witness"])


@pytest.mark.xdist_group("containers")
@pytest.mark.parametrize("kind", [Docker, Podman])
def test_containers(agent, kind):
    with kind() as engine:
        section = f'host = "{engine.host}", image = "{engine.base()}", arguments = {witnessed(agent)}'
        rage(agent, engine.namespace, f"backend = {engine.backend}\n{engine.backend} {{ {section} }}")
        assert engine.containers() == []


@pytest.mark.xdist_group("kubernetes")
def test_kubernetes(agent):
    with Kubernetes() as cluster:
        agent.env["KUBECONFIG"] = str(cluster.kubeconfig)
        section = f'image = "{IMAGE}", arguments = {witnessed(agent)}'
        rage(agent, cluster.network, f"backend = kubernetes\nkubernetes {{ {section} }}", address=NODE_ADDRESS)


@pytest.mark.xdist_group("slurm")
def test_slurm(agent):
    with Slurm() as cluster:
        agent.env.update(cluster.env)
        rage(agent, cluster.network, "backend = slurm\nslurm.poll = 2s")


@pytest.mark.xdist_group("conda")
def test_conda(agent, stand_in):
    needs("micromamba")
    assert Storm(agent, stand_in, seed=2, backend="backend = conda").rage(KILLS, at_least=6) == []
