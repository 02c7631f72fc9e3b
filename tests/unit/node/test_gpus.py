"""Detecting and reading GPUs and their MIG instances, through the stand-in for NVML."""

import json
import sys

import pytest

from task_agent.node import gpus
from task_agent.node.gpus import GpuProcess, NoDriver, detect_gpus, driver_version, read_gpus
from tests.rigs.fake_nvml import pynvml


@pytest.fixture
def set_gpus(tmp_path, monkeypatch):
    file = tmp_path / "gpus.json"
    monkeypatch.setenv("FAKE_NVML", str(file))
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.setattr(gpus, "_initialized", False)
    return lambda *described: file.write_text(json.dumps(described))


def test_mig_instances_follow_their_gpu_and_keep_the_numbers_of_their_slots(set_gpus):
    set_gpus({}, {"mig": {0: {}, 6: {}}}, {})
    assert [(gpu.id, gpu.cuda_name) for gpu in detect_gpus()] == [
        ("0", "0"),
        ("1", "1"),
        ("1:0", "MIG-00000010"),
        ("1:6", "MIG-00000016"),
        ("2", "2"),
    ]


@pytest.mark.parametrize("gpu", [{"mig": {}}, {"mig_pending": {}}], ids=["unpartitioned", "before its reset"])
def test_a_gpu_without_instances_is_listed_alone(set_gpus, gpu):
    set_gpus(gpu)
    assert [gpu.id for gpu in detect_gpus()] == ["0"]


def test_each_instance_is_read_by_itself_and_has_no_utilization(set_gpus):
    set_gpus({"mig": {0: {}, 1: {"compute": {4242: 1000}}}})
    _, idle, busy = read_gpus()
    assert (idle.id, idle.memory_used_bytes, idle.processes) == ("0:0", 0, ())
    assert (busy.id, busy.memory_used_bytes, busy.processes) == ("0:1", 1000, (GpuProcess(4242, 1000),))
    assert busy.utilization_percent is None


def test_a_gpu_that_has_fallen_off_the_bus_hides_no_other(set_gpus):
    set_gpus({"lost": {}}, {"mig": {0: {}}})
    assert [gpu.id for gpu in detect_gpus()] == ["1", "1:0"]


def test_without_a_driver_only_detection_raises(set_gpus):
    assert (read_gpus(), driver_version()) == ([], None)
    with pytest.raises(NoDriver, match="Driver Not Loaded"):
        detect_gpus()
