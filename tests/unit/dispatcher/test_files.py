"""Whose files a task uses, and when files and rows are deleted."""

import os
import random
import subprocess

import pytest

from task_agent.dispatcher.store import Submission
from task_agent.model.errors import TaskAgentError
from task_agent.model.task import InPlace
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec

HOUR_S = 3600
USES = {
    "link": lambda path: {"spec": spec(links={"out": path})},
    "in place": lambda path: {"spec": spec(code=InPlace(path))},
    "argument": lambda path: {"spec": spec("eval", f"--checkpoint={path}/model.pt")},
    "script": lambda path: {"spec": spec("sh", "-c", f"cp '{path}/../../9/../1/x' .")},
    "variable": lambda path: {"spec": spec(environment={"SEARCH": f"/data:{path}"})},
    "through a link of the user's": lambda path: {"spec": spec("/home/latest"), "paths": (path,)},
    "sweep": lambda path: {"spec": spec(path[:-3] + "{n}/1"), "sweep": {"n": ("1",)}},
}


@pytest.mark.parametrize("use", USES)
def test_rm_refuses_a_task_whose_files_another_uses(rig, use):
    rig.start().run(wrote=["model.pt"])
    rig.call(m.Submit("token", **USES[use](f"{rig.paths.tasks}/1/1")))
    rig.end("2")
    with pytest.raises(TaskAgentError, match="files of task 1 are used by task 2"):
        rig.remove("1")
    assert (rig.paths.tasks / "1/1/model.pt").exists()
    rig.remove("1", "2")
    assert (rig.states(), os.listdir(rig.paths.records), list(rig.paths.tasks.glob("[!.]*"))) == ({}, [], [])


def test_force_removes_it_and_a_longer_id_is_no_use_of_it(rig):
    rig.start().run(wrote=["model.pt"])
    rig.run(f"{rig.paths.tasks}/1/1", wrote=["model.pt"])
    rig.run(f"{rig.paths.tasks}/21/1")
    rig.remove("1", force=True)
    rig.remove("2")
    assert list(rig.states()) == ["3"]


def test_a_servers_task_uses_files_too(rig, source):
    rig.configure(default="", remote="source = scripted")
    rig.start().run(wrote=["model.pt"])
    source.broken["arguments"], source.waiting["remote"] = ["cat", f"{rig.paths.tasks}/1/1/model.pt"], ["abc"]
    rig.end("abc")
    with pytest.raises(TaskAgentError, match="used by task abc"):
        rig.remove("1")


def test_a_folder_that_has_a_new_tasks_id_is_neither_adopted_nor_deleted(rig):
    for name in ("1", "2", "999999"):
        (rig.paths.tasks / name).mkdir(parents=True)
        (rig.paths.tasks / name / "theirs").touch()
    assert (rig.start().submit(), rig.submit()) == ("1", "2")
    assert not (rig.paths.tasks / "1/theirs").exists()
    rig.remove("2")
    rig.end("1")
    rig.remove("1")
    assert len(list(rig.paths.tasks.glob("[!.]*/theirs"))) == 3


def test_a_removed_tasks_secret_is_in_none_of_the_databases_files(rig):
    rig.start().call(m.Drain(True))
    # With this seed, SQLite leaves copies of three of them in pages that it has rearranged.
    chance, secrets = random.Random(2), {}
    with rig.dispatcher.store.transaction():
        for _ in range(1500):
            secret = chance.randbytes(10).hex()
            task = spec("x" * chance.randrange(600), environment={"HF_TOKEN": secret})
            [id] = rig.dispatcher.lifecycle.submit([task], Submission("local", "default", 0), ())
            secrets[id] = secret.encode()
    order = chance.sample(list(secrets), len(secrets))
    for start in range(0, len(order), 100):
        rig.remove(*(removed := order[start : start + 100]))
        stored = subprocess.check_output(["cat", *rig.paths.internal.glob("tasks.db*")])
        assert [id for id in removed if secrets[id] in stored] == []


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


def test_a_jump_of_the_clock_takes_nothing_from_a_submit_that_is_under_way(rig):
    request = m.Submit("token", spec())
    first = rig.start().call(request)
    (pack := rig.paths.spool / "pack").touch()
    rig.clock.step_wall(10_000 * HOUR_S)
    rig.pass_time(HOUR_S)
    assert (pack.exists(), rig.call(request)) == (True, first)
    rig.pass_time(HOUR_S + 1)
    assert not pack.exists()
