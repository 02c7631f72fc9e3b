"""Upgrades from the released agent's real code. The clusters' are with their other tests."""

import sys

import pytest

from tests.rigs.engines import Docker
from tests.support.agent import Agent
from tests.support.released import SECRET, check_upgrade_while_running, on_the_release, released_command
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel


def test_a_running_task_is_adopted(agent):
    check_upgrade_while_running(agent, agent.root / "gate")


def test_the_new_command_says_to_restart_a_released_daemon_and_can_stop_it(agent, gates):
    current, agent.command = agent.command, released_command()
    task = gates.submit("running")
    agent.wait_for_output(task, "begun")
    agent.command = current
    for command in (["ls"], ["submit", "true"], ["wait", task]):
        assert "different versions; restart the daemon" in agent(*command, code=1).stderr
    assert "task-agent daemon --stop; task-agent daemon --detached" in agent("doctor", code=1).stdout

    agent("daemon", "--stop")
    assert "the daemon is not running" in agent("status", code=1).stderr
    gates.release("running")
    agent("wait", task)
    assert [(each["id"], each["attempts"]) for each in agent.json("ls")] == [(task, 1)]


def test_the_released_command_is_told_to_upgrade_and_changes_nothing(agent):
    agent("daemon", "--detached")
    current, agent.command = agent.command, released_command()
    for command in (["ls"], ["submit", "true"], ["drain"]):
        assert agent(*command, code=1).stderr.splitlines() == [
            "error: this command is older than the daemon",
            f"hint: upgrade it, or use the task-agent that is installed in {sys.prefix}",
        ]
    agent.command = current
    assert agent.json("ls") == []
    agent("run", "true")


@pytest.mark.xdist_group("engine-contract")
def test_a_running_container_is_adopted(tmp_path):
    released_command()
    with Docker() as engine, Agent(tmp_path, engine.namespace.prefix) as agent:
        agent.queue("default", f'backend = docker\ndocker {{ host = "{engine.host}", image = "{engine.base()}" }}')
        (shared := tmp_path / "shared").mkdir()
        check_upgrade_while_running(agent, shared / "gate", "--link", shared)


def test_tasks_in_every_state_go_on_as_they_would_have(agent, gates):
    agent.configure(gpus=["0", "1", "2", "3"])
    agent.queue("default", "gpu_groups = auto\nstop_grace = 1h")
    build_wheel(agent.wheels, "toy", "1.0")
    waits = f"echo begun; until [ -e {gates.folder}/late ]; do sleep 0.02; done"
    with on_the_release(agent):
        agent("run", "--env", f"HF_TOKEN={SECRET}", "--", "sh", "-c", "echo $HF_TOKEN; echo 1 | tee model.pt ../score")
        imports_late = agent.submit("--package", "toy", "--", "sh", "-c", f"{waits}; python -c 'import toy' >../beside")
        ends_meanwhile = gates.submit("meanwhile")
        in_grace = agent.submit("--", "sh", "-c", f"trap 'echo told' TERM; {waits}")
        aborted_later = gates.submit("aborted")
        follows = agent.submit("--after", imports_late, "true")
        for task in (imports_late, ends_meanwhile, in_grace, aborted_later):
            agent.wait_for_output(task, "begun")
        agent("abort", in_grace)
        agent.wait_for_output(in_grace, "told")
        before = agent.show(1)
    gates.release("meanwhile", 3)
    wait_for(lambda: not agent.processes(" meanwhile"), "a task to end while no daemon runs")
    assert agent.log(1) == f"{'*' * len(SECRET)}\n1\n"

    assert agent.wait(ends_meanwhile)["exit_code"] == 3
    assert [gpu["tasks"] for gpu in agent.json("status")["gpus"]].count([]) == 1
    agent("abort", aborted_later)
    gates.release("late")
    reasons = [agent.wait(task)["reason"] for task in (imports_late, in_grace, aborted_later, follows)]
    assert reasons == ["success", "aborted", "aborted", "success"]
    assert {task["attempts"] for task in agent.json("ls")} == {1}
    assert agent.show(imports_late)["outputs"] == [str(agent.state / f"tasks/{imports_late}/1/beside")]
    assert agent.show(1)["outputs"] == before["outputs"]
    assert [(agent.state / "tasks/1/1" / name).read_text() for name in ("code/model.pt", "score")] == ["1\n"] * 2

    agent.queue("default", "keep_outputs = 0s")
    agent("reload")
    wait_for(lambda: not (agent.state / "tasks/1/1/score").exists(), "keep_outputs to take the files")
    assert agent.log(1) == f"{'*' * len(SECRET)}\n1\n"
