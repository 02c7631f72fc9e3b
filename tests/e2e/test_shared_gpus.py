"""GPUs that others use, or whose driver comes late. NVML is a stand-in; everything above it is real."""

import json
from pathlib import Path

import pytest

from task_agent.model.settings import GIB
from task_agent.node.disk.files import write_atomically
from tests.support.waiting import wait_for


@pytest.fixture
def set_gpus(agent):
    file = agent.root / "gpus.json"
    agent.env.update(PYTHONPATH=str(Path(__file__).parents[1] / "rigs/fake_nvml"), FAKE_NVML=str(file))
    (agent.config / "agent.conf").write_text("gpus.quiet_period = 0s")
    return lambda *gpus: write_atomically(file, json.dumps(gpus).encode())


def test_a_gpu_that_someone_else_computes_on_waits_until_it_is_free(agent, gates, set_gpus):
    desktop = {"graphics": {10: 4 * GIB}, "compute": {10: 4 * GIB, 11: GIB // 10}}
    set_gpus({"compute": {4242: 8 * GIB}}, desktop)
    agent("daemon", "--detached")
    gates.submit("first")
    second = gates.submit("second")
    gates.wait_started("first")
    assert gates.started() == [("first", "1")]
    assert "process 4242 holds 8.0 GiB" in agent("status").stdout
    assert "someone else" in agent.show(second)["waiting"]
    assert all(part in agent("top").stdout.splitlines()[2] for part in ("90%", "8/24", "someone else"))
    assert "driver 570.0" in agent("doctor").stdout

    set_gpus({}, desktop)
    gates.wait_started("second")
    assert gates.started()[1] == ("second", "0")
    opened_by = (agent.root / "gpus.json.opened").read_text().split()
    assert opened_by.count(str(agent.json("status")["dispatcher"]["pid"])) == 1


def test_the_threshold_is_a_setting(agent, set_gpus):
    set_gpus({"compute": {4242: 8 * GIB}})
    (agent.config / "agent.conf").write_text('gpus.foreign_memory = "10GB"')
    agent("daemon", "--detached")
    assert agent("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n"


def test_a_driver_that_comes_late_is_waited_for(agent, set_gpus):
    agent.queue("default", 'gpu_groups = ["0"]')
    agent("daemon", "--detached")
    task = agent.submit("--", "printenv", "CUDA_VISIBLE_DEVICES")
    wait_for(lambda: "driver does not answer" in agent.show(task)["waiting"])
    set_gpus({})
    assert agent.wait(task)["state"] == "completed"
    assert agent.log(task) == "0\n"


def test_a_driver_that_hangs_holds_up_only_tasks_that_need_a_gpu(agent, set_gpus):
    set_gpus({"hangs": {}})
    agent("daemon", "--detached")
    task = agent.submit("--", "printenv", "CUDA_VISIBLE_DEVICES")
    wait_for(lambda: "driver does not answer" in agent.show(task)["waiting"])
    agent("reload")
    assert agent("run", "--gpus", "0", "--", "echo", "on the CPU").stdout == "on the CPU\n"
    set_gpus({})
    assert agent.wait(task)["state"] == "completed"
    assert agent.log(task) == "0\n"


def test_somebody_who_joined_our_task_on_its_gpu_keeps_the_next_one_off(agent, gates, set_gpus):
    set_gpus({})
    agent("daemon", "--detached")
    gates.submit("first")
    second = gates.submit("second")
    gates.wait_started("first")
    set_gpus({"compute": {4242: 8 * GIB}})
    gates.release("first")
    wait_for(lambda: "someone else" in agent.show(second)["waiting"])
    assert gates.started() == [("first", "0")]
