"""Leases, priorities and dependencies. The GPUs are declared, not real: a task shows which it was given."""

import os

import pytest

from tests.support.waiting import wait_for


def test_overlapping_groups_never_collide_and_the_pair_is_not_starved(agent, gates):
    agent.configure(gpus=["0", "1"])
    agent.queue("single", 'gpu_groups = ["0", "1"]')
    agent.queue("pair", 'gpu_groups = ["0,1"]')
    agent("daemon", "--detached")
    wait_for(lambda: all(worker["pid"] for worker in agent.json("status")["workers"]))
    first, _ = gates.submit("a", "-q", "single"), gates.submit("b", "-q", "single")
    gates.wait_started("a", "b")
    pair, later = gates.submit("pair", "-q", "pair"), gates.submit("c", "-q", "single")
    gates.release("a")
    agent.wait(first)
    assert "in use by task 2" in agent.show(pair)["waiting"]
    assert agent.show(later)["state"] == "queued"
    gates.release("b")
    gates.wait_started("pair")
    assert agent.show(later)["state"] == "queued"
    assert {worker["name"]: worker["tasks"] for worker in agent.json("status")["workers"]}["gpu0,1"] == [pair]
    gates.release("pair")
    gates.wait_started("c")
    assert sorted(gpus for _, gpus in gates.started()[:2]) == ["0", "1"]
    assert gates.started()[2] == ("pair", "0,1")


def test_priorities_and_turns_among_equals(agent, gates):
    for name, priority in (("a", 0), ("b", 0), ("urgent", 5)):
        agent.queue(name, f"priority = {priority}")
    agent("daemon", "--detached")
    agent("drain")
    names = ["a1", "a2", "b1", "b2", "urgent1"]
    for name in names:
        gates.release(name)
    ids = [gates.submit(name, "-q", name[:-1]) for name in names]
    wait_for(lambda: not any(queue["problem"] for queue in agent.json("status")["queues"]))
    agent("resume")
    agent("wait", *ids)
    assert gates.order() == ["urgent1", "a1", "b1", "a2", "b2"]


def test_slots_share_a_gpu(agent, gates):
    agent.configure(gpus=["0", "1"])
    agent.queue("default", 'gpu_groups = ["1"]\nslots = 2')
    third = [gates.submit(name) for name in "abc"][-1]
    gates.wait_started("a", "b")
    assert sorted(gates.started()) == [("a", "1"), ("b", "1")]
    assert "its GPUs are in use by task 1, 2" in agent.show(third)["waiting"]


def test_an_auto_queue_makes_groups_on_demand(agent, gates):
    agent.configure(gpus=["0", "1", "2"])
    gates.submit("two", "--gpus", "2")
    gates.wait_started("two")
    gates.submit("one")
    gates.submit("none", "--gpus", "0")
    gates.wait_started("one", "none")
    assert dict(gates.started()) == {"two": "0,1", "one": "2", "none": ""}
    assert "gives a task at most 3" in agent("submit", "--gpus", "4", "true", code=1).stderr


def test_a_gpu_queue_without_its_devices_waits_until_they_are_there(agent, gates):
    agent.queue("default", 'gpu_groups = ["0"]')
    task = gates.submit("a")
    assert "waiting for GPU 0" in agent.show(task)["waiting"]
    assert agent.json("status")["workers"] == []
    agent.configure(gpus=["0"])
    agent("reload")
    gates.wait_started("a")
    assert gates.started() == [("a", "0")]


def test_after_waits_for_success_and_passes_failure_on(agent, gates):
    agent.queue("default", "slots = 4")
    good, bad = gates.submit("good"), gates.submit("bad")
    child = agent.submit("--after", good, "true")
    doomed = agent.submit("--after", good, "--after", bad, "true")
    grandchild = agent.submit("--after", doomed, "true")
    assert agent.show(child)["waiting"] == f"it comes after task {good}"
    gates.release("good")
    agent("wait", child)
    assert agent.show(doomed)["state"] == "queued"
    gates.release("bad", 1)
    assert [agent.wait(task)["reason"] for task in (doomed, grandchild)] == ["dependency-failed"] * 2
    assert "retry that first" in agent("retry", doomed, code=1).stderr
    gates.release("bad")
    agent("retry", bad)
    agent("retry", doomed)
    agent("wait", doomed)


def test_reload_changes_queues_without_touching_a_running_task(agent, gates):
    agent.queue("old", "environment.WHICH = old")
    running, kept = gates.submit("a", "-q", "old"), agent.submit("-q", "old", "--", "printenv", "WHICH")
    gates.wait_started("a")
    (agent.config / "queues.d/old.conf").unlink()
    agent.configure(gpus=["0"])
    agent.queue("new", 'gpu_groups = ["0"]')
    agent("reload")
    assert "no longer configured" in agent.show(kept)["waiting"]

    agent.queue("new", "slot = 2")
    assert "The old settings stay in force" in agent("reload", code=1).stderr
    status = agent.json("status")
    assert "new.conf: slot: unknown key" in status["problems"][0]
    os.kill(status["dispatcher"]["pid"], 9)
    assert agent("run", "-q", "new", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n"

    gates.release("a")
    assert agent.wait(running)["state"] == "completed"
    wait_for(lambda: [worker["name"] for worker in agent.json("status")["workers"]] == ["gpu0"])
    agent.queue("new", "")
    agent.queue("old", "environment.WHICH = changed")
    agent("reload")
    agent("wait", kept)
    assert agent.log(kept) == "changed\n"


@pytest.mark.gpu
def test_a_real_gpu_is_detected_leased_and_seen_by_the_task(agent):
    from task_agent.node.gpus import read_gpus

    if not read_gpus():
        pytest.skip("needs an NVIDIA GPU")
    (agent.config / "agent.conf").unlink()
    count = "import ctypes\ncuda, n = ctypes.CDLL('libcuda.so.1'), ctypes.c_int()\ncuda.cuInit(0)\n"
    agent.write("count.py", count + "cuda.cuDeviceGetCount(ctypes.byref(n))\nprint(n.value)\n")
    assert agent("run", "count.py").stdout == "1\n"
    assert agent("run", "--gpus", "0", "count.py").stdout == "0\n"
    assert agent.json("status")["gpus"][0]["uuid"].startswith("GPU-")
