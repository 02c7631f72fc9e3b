"""When `keep_outputs` takes a task's files."""

import os

import pytest

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.protocol import messages as m

HOUR_S = 3600


@pytest.fixture
def expiring(rig):
    rig.configure(default='keep_outputs = "1h"\nslots = 2')
    return rig.start()


def test_keep_outputs_takes_the_whole_tree_and_the_layers_and_leaves_the_log(expiring):
    task = expiring.submit()
    folder = AttemptFolder.of(expiring.paths, "1.1")
    (folder.layer / "lib").mkdir(parents=True)
    (folder.tree / "beside").mkdir(mode=0)
    (folder.path / "task.log").touch()
    expiring.end(task, kept_files=True)
    expiring.pass_time(HOUR_S - 10)
    assert folder.layer.exists()
    expiring.pass_time(20)
    assert (folder.layer.exists(), folder.tree.exists(), (folder.path / "task.log").exists()) == (False, False, True)
    expiring.pass_time(5)
    expiring.until(lambda: not os.listdir(expiring.paths.trash))


@pytest.mark.parametrize("reboots", [False, True])
def test_keep_outputs_does_not_follow_a_jump_of_the_clock(expiring, reboots):
    expiring.run(wrote=["model.pt"])
    if reboots:
        expiring.stop()
        expiring.clock.reboot()
        expiring.clock.advance(2 * HOUR_S)  # as in a new container, which has the uptime of its host
        expiring.clock.step_wall(-2 * HOUR_S)
        expiring.start()
    expiring.clock.step_wall(100 * HOUR_S)
    expiring.pass_time(60)
    assert (expiring.paths.tasks / "1/1/model.pt").exists()
    expiring.clock.step_wall(-200 * HOUR_S)
    expiring.pass_time(HOUR_S)
    assert not (expiring.paths.tasks / "1").exists()


def test_keep_outputs_waits_for_a_task_that_runs_again(expiring):
    expiring.run(wrote=["model.pt"])
    expiring.call(m.Retry("1", "token"))
    expiring.pass_time(2 * HOUR_S)
    expiring.end("1")
    expiring.pass_time(60)
    assert (expiring.paths.tasks / "1/1/model.pt").exists()


def test_keep_outputs_waits_while_a_user_runs_or_has_files(expiring):
    expiring.run(wrote=["model.pt"])
    user = expiring.submit(links={"out": f"{expiring.paths.tasks}/1/1"})
    expiring.pass_time(2 * HOUR_S)
    expiring.end(user, output_count=1)
    expiring.pass_time(HOUR_S - 10)
    assert (expiring.paths.tasks / "1/1/model.pt").exists()
    expiring.pass_time(20)
    assert not (expiring.paths.tasks / "1").exists()
