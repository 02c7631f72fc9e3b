"""A completed task's files and log outlast a power cut, on real file systems."""

import pytest

from tests.rigs.power import Power
from tests.support.waiting import wait_for

WRITES = 'for path; do head -c 300000 /dev/zero | tr "\\0" w >"$path"; done; seq 1000'
WEIGHTS, LOG = "w" * 300_000, "".join(f"{number}\n" for number in range(1, 1001))


@pytest.fixture
def power(agent):
    with Power(agent) as power:
        yield power


def test_wherever_it_wrote(agent, power):
    linked, elsewhere = power.add_disk("linked"), power.add_disk("elsewhere")
    places = ["model.pt", "../../output/model.pt", "linked/model.pt", elsewhere / "model.pt"]
    agent("run", "--link", linked, "--", "sh", "-c", WRITES, "sh", *places)
    agent.project = power.add_disk("project-in-place")
    power.cut()
    written = [agent.state / "tasks/1/1/code/model.pt", agent.state / "tasks/1/output/model.pt"]
    assert [path.read_text() for path in (*written, linked / "model.pt", elsewhere / "model.pt")] == [WEIGHTS] * 4
    assert (agent.show(1)["state"], agent.log(1)) == ("completed", LOG)

    agent("run", "--in-place", "--", "sh", "-c", WRITES, "sh", "model.pt")
    power.cut()
    assert (agent.project / "model.pt").read_text() == WEIGHTS


def test_a_task_that_ends_while_the_daemon_is_stopped(agent, power):
    gate = agent.root / "gate"
    task = agent.submit("--", "sh", "-c", f"echo begun; until [ -e {gate} ]; do sleep 0.02; done; {WRITES}", "sh", "a")
    agent.wait_for_output(task, "begun")
    agent("daemon", "--stop")
    gate.touch()
    wait_for(lambda: not agent.processes("shim.py"), "the shim to end")
    power.cut()
    assert (agent.wait(task)["state"], agent.log(task)) == ("completed", "begun\n" + LOG)
    assert (agent.state / "tasks/1/1/code/a").read_text() == WEIGHTS


def test_a_cut_between_the_exit_and_the_sync_is_no_success(agent, power):
    held = agent.root / "held"
    agent.queue("default", f'hooks.after = "[ -e {held} ] || {{ touch {held}; sleep 600; }}"')
    task = agent.submit("--", "sh", "-c", WRITES, "sh", "model.pt")
    follower = agent.submit("--after", task, "true")
    wait_for(held.exists, "the command to exit")
    power.cut()
    ended = agent.wait(task)
    assert (ended["reason"], ended["exit_code"]) == ("interrupted", 0)
    assert "before its files were known to be on disk" in agent("logs", task).stderr
    assert agent.wait(follower)["reason"] == "dependency-failed"
