"""A warm start on each backend through each source, from a small repository and from a large one.

The task needs no package, except conda-forge's Python on the conda backend.
The ClearML server is the stand-in. Name backends to time only those.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from benchmarks.harness import make_repository, runs, stamp, table, workspace
from tests.rigs.clearml import Clearml
from tests.rigs.clearml_server import StandIn
from tests.rigs.engines import Docker, Podman
from tests.rigs.kubernetes import IMAGE, NODE_ADDRESS, Kubernetes
from tests.rigs.slurm import Slurm
from tests.support.agent import Agent
from tests.support.netns import Namespace, entered
from tests.support.waiting import wait_for

BACKENDS = ("venv", "conda", "docker", "podman", "slurm", "kubernetes")
FILES = (0, 50_000)


@contextmanager
def rig(backend: str, agent: Agent) -> Iterator[tuple[Namespace | None, str]]:
    """The network in which the backend works, unless that is this machine's, and its section of a queue file."""
    if backend in ("docker", "podman"):
        with Docker() if backend == "docker" else Podman() as engine:
            yield engine.namespace, f'{backend} {{ host = "{engine.host}", image = "{engine.base()}" }}'
    elif backend == "slurm":
        with Slurm() as cluster:
            agent.env.update(cluster.env)
            yield cluster.network, ""
    elif backend == "kubernetes":
        with Kubernetes() as cluster:
            agent.env["KUBECONFIG"] = str(cluster.kubeconfig)
            yield cluster.network, f'kubernetes.image = "{IMAGE}"'
    else:
        yield None, ""


def from_local(agent: Agent, project: Path) -> float:
    began = time.time()
    return stamp(agent("run", "train.py", cwd=project).stdout) - began


def from_clearml(clearml: Clearml, project: Path) -> float:
    commit = subprocess.check_output(["git", "-C", project, "rev-parse", "HEAD"], text=True).strip()
    task = clearml.create(script={"repository": project.as_uri(), "version_num": commit, "entry_point": "train.py"})
    began = time.time()
    assert clearml.wait(clearml.enqueue(task))["status"] == "completed", clearml.log(task)
    return stamp(clearml.log(task)) - began


def warm_starts(backend: str, root: Path, projects: dict[int, Path]) -> dict[str, list[float]]:
    samples = {}
    with Agent(root / backend) as agent, rig(backend, agent) as (network, section):
        with entered(network.path) if network else nullcontext():
            clearml = Clearml(StandIn(address=NODE_ADDRESS) if backend == "kubernetes" else StandIn())
        with closing(clearml.server):
            agent.prefix = network.prefix if network else []
            agent.queue("default", f"backend = {backend}\n{section}")
            clearml.start(agent, f"backend = {backend}\n{section}")
            for files, project in projects.items():
                for source, start, client in (("local", from_local, agent), ("ClearML", from_clearml, clearml)):
                    found = []
                    for _ in range(1 + runs(3 if files else 5)):
                        found.append(start(client, project))
                        if files:
                            wait_for(lambda: not any(agent.state.glob("tasks/.trash/*")), timeout_s=300)
                        time.sleep(0.3)  # for what the engine clears away
                    samples[f"{source}, {files + 2:,} files"] = found[1:]
            agent.kill_all()
    return samples


if __name__ == "__main__":
    with workspace() as root:
        conda_list = {"environment.yml": "dependencies: [python=3.12]\n"}
        projects = {files: root / f"project{files}" for files in FILES}
        for files, project in projects.items():
            make_repository(project, files, 2000, conda_list)
        for backend in sys.argv[1:] or BACKENDS:
            table(f"{backend}: warm, submit or enqueue to first line", warm_starts(backend, root, projects))
