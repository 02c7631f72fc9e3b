import dataclasses

import pytest

from task_agent.backend import Gpu, GpuNumbering, Launch, Paths
from task_agent.backend.suite import Bench
from task_agent.model.settings import QueueSettings


@pytest.fixture
def bench(tmp_path):
    return Bench(QueueSettings(name="q"), Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache"))


SOURCES = ("base", "queue", "defaults", "task", "launch")


@pytest.mark.parametrize("strongest", range(len(SOURCES)))
def test_the_strongest_source_of_a_variable_wins(bench, strongest):
    given = {source: {"X": source} if rank <= strongest else {} for rank, source in enumerate(SOURCES)}
    bench.queue = QueueSettings(name="q", environment=given["queue"])
    job = bench.job("", **given["task"])
    launch = job.compose(Launch([], given["launch"]), base=given["base"], defaults=given["defaults"])
    assert launch.variables["X"] == SOURCES[strongest]


def test_nothing_outranks_the_agents_variables(bench):
    theirs = dict.fromkeys(("TASK_AGENT_OUTPUT_DIR", "TASK_AGENT_ATTEMPT_DIR", "PWD", "CUDA_VISIBLE_DEVICES"), "theirs")
    launch = bench.job("", **theirs).compose(Launch([], theirs), base=theirs, defaults=theirs)
    assert "theirs" not in launch.variables.values()


def test_container_arguments_may_correct_what_a_source_has_set(bench):
    bench.queue = QueueSettings(name="q", source="clearml")
    job = bench.job("", CLEARML_API_HOST="http://localhost")
    launch = job.compose(Launch([]), defaults={"CLEARML_API_HOST": "http://server"})
    assert launch.variables["CLEARML_API_HOST"] == "http://server"


@pytest.mark.parametrize(
    ("numbering", "for_cuda", "for_runtime"),
    [
        (GpuNumbering.HOST, "2,3", "2,3"),
        (GpuNumbering.CONTAINER, "0,1", "GPU-a,3"),
        (GpuNumbering.PRIVILEGED, "2,3", "GPU-a,3"),
        (GpuNumbering.CLUSTER, None, None),
    ],
)
def test_gpus_are_named_as_the_command_will_see_them(bench, numbering, for_cuda, for_runtime):
    job = dataclasses.replace(bench.job("", NVIDIA_VISIBLE_DEVICES="all"), gpus=(Gpu("2", "GPU-a"), Gpu("3")))
    variables = job.compose(Launch([]), numbering=numbering).variables
    assert (variables.get("CUDA_VISIBLE_DEVICES"), variables.get("NVIDIA_VISIBLE_DEVICES")) == (for_cuda, for_runtime)
