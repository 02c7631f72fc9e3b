"""A source, a worker or a file of the daemon's goes wrong, and the rest goes on."""

import os
import stat

import pytest

from task_agent.dispatcher.profile_marks import Mark, live_marks, write_mark
from task_agent.dispatcher.sources import context as source_link
from task_agent.model.settings import QueueSettings
from task_agent.protocol import messages as m
from task_agent.protocol import restarts

ON_THE_GPU = 'gpu_groups = ["0"]'


@pytest.fixture
def mixed(rig, source):
    """Three queues on one GPU."""
    remote = f"{ON_THE_GPU}\nsource = scripted"
    rig.configure(gpus=["0"], default=ON_THE_GPU, first=f"{remote}\npriority = 1", second=remote)
    return rig


@pytest.mark.parametrize("method", ["offers", "problem", "depth"])
def test_a_source_that_raises_for_one_queue_holds_up_no_other(mixed, source, method):
    source.broken[method], source.waiting["second"] = ["first"], ["abc"]
    mixed.start().end("abc")
    mixed.run()
    problems = {queue.name: queue.problem for queue in mixed.status().queues if queue.problem}
    assert (list(problems), f"{method} of first" in problems["first"]) == (["first"], True)
    source.broken.clear()
    mixed.until(lambda: not any(queue.problem for queue in mixed.status().queues))


def test_a_claim_that_raises_frees_its_gpu_and_is_tried_again(mixed, source, caplog):
    source.broken["claim"], source.waiting["first"] = ["bad"], ["bad", "good"]
    mixed.start().end("good")
    mixed.run()
    assert (mixed.status().gpus[0].tasks, "task bad could not be taken" in caplog.text) == ((), True)
    source.broken.clear()
    mixed.pass_time(5)
    mixed.end("bad")


def test_an_update_that_raises_for_one_attempt_does_not_keep_the_others_unreported(mixed, source):
    source.broken["update"], source.waiting["first"] = ["bad"], ["bad", "good"]
    mixed.start().end("bad")
    mixed.end("good")
    mixed.run()
    assert mixed.status().unreported == 1


def test_a_claim_that_a_broken_source_never_answers_does_not_keep_its_gpu(mixed, source):
    source.broken["answer"], source.waiting["first"] = ["bad"], ["bad"]
    mixed.start().stop()
    source.broken["update"] = ["bad"]
    task = mixed.start().submit()
    assert mixed.launched == []
    mixed.pass_time(31)
    mixed.end(task)


def test_a_source_cannot_take_over_a_local_tasks_id(mixed, source):
    mixed.start().run()
    source.waiting["first"] = ["1", "7"]
    mixed.end("7")
    assert (mixed.run(), mixed.launched) == ("8", ["1.1", "7.1", "8.1"])


def test_a_local_task_that_cannot_be_claimed_fails_and_does_not_block_its_queue(mixed, monkeypatch):
    monkeypatch.setattr(source_link, "known_secrets", lambda spec, queue: {"true": []}[spec.command.args[0]])
    bad = mixed.start().submit("odd")
    mixed.run()
    assert (mixed.show(bad).reason, "KeyError" in mixed.show(bad).message) == ("setup-failed", True)


def test_a_gpu_is_free_while_files_are_synced_and_what_comes_after_waits(mixed):
    first = mixed.start().submit()
    mixed.submit(after=[first])
    mixed.submit()
    mixed.workers["gpu0"].update("1.1", released_at=1.0)
    mixed.settle()
    assert (mixed.states(), mixed.status().gpus[0].tasks) == ({"1": "running", "2": "queued", "3": "running"}, ("3",))


def test_a_silent_worker_is_named_given_nothing_and_replaced(rig):
    rig.configure(gpus=["0", "1"], default="gpu_groups = auto\nslots = 2")
    running = rig.start().submit()
    rig.workers["gpu0"].silent = True
    rig.pass_time(10, step_s=2)
    assert "worker gpu0 does not answer" in rig.status().problems[0]
    assert "does not answer" in rig.show(running).waiting
    tasks = [rig.submit() for _ in range(3)]
    assert [rig.show(task).worker for task in tasks] == ["gpu1", "gpu1", None]
    rig.pass_time(10, step_s=2)
    rig.end(running)
    assert (rig.killed, rig.status().problems, rig.show(running).attempts) == (["gpu0"], (), 1)


def test_a_pause_of_the_whole_machine_makes_no_worker_silent(rig):
    rig.start().workers["cpu"].silent = True
    rig.pass_time(3600)
    assert (rig.killed, rig.status().problems) == ([], ())


def test_deaths_in_a_row_are_a_problem_until_a_life_lasts(rig):
    rig.start()
    for _ in range(4):
        restarts.note_start(rig.paths, "worker cpu", rig.clock.uptime())
    assert "the worker cpu has died 3 times in a row" in rig.status().problems[0]
    rig.pass_time(10)
    assert rig.status().problems == ()
    pauses = []
    for _ in range(3):
        restarts.note_start(rig.paths, "metrics", 0)
        pauses.append(restarts.note_failure(rig.paths, "metrics", 1, "no port"))
    assert pauses == [0.25, 0.5, 1]


def test_after_a_failed_write_nothing_starts_or_is_blamed_until_one_succeeds(mixed):
    first, second = mixed.start().submit(), mixed.submit()
    mixed.dispatcher.store.db.run("PRAGMA query_only = ON")
    mixed.end(first)
    assert "cannot be written" in mixed.status().problems[0]
    assert "cannot be written" in mixed.show(second).waiting
    mixed.dispatcher.store.db.run("PRAGMA query_only = OFF")
    mixed.pass_time(3)
    mixed.end(second)
    assert (mixed.states(), mixed.status().problems) == ({"1": "success", "2": "success"}, ())


def test_folders_that_a_task_closed_get_their_modes_back(rig):
    rig.start().run()
    rig.paths.tasks.chmod(0o2750)
    rig.pass_time(1)
    folders = (rig.paths.records, rig.paths.tasks, rig.paths.state)
    before = [stat.S_IMODE(folder.stat().st_mode) for folder in folders]
    for folder in folders:
        folder.chmod(0)
    rig.run()
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == before


@pytest.mark.parametrize("damage", [lambda path: None, lambda path: path.write_bytes(b"\xff\0"), os.mkdir])
def test_the_daemons_small_files_heal(rig, damage):
    rig.start().call(m.SetProfile("profile", (QueueSettings(name="extra"),)))
    (rig.paths.run / "profiles").mkdir()
    os.close(write_mark(rig.paths, Mark("profile", held=False)))
    agent_id = os.readlink(link := rig.paths.internal / "agent-id")
    rig.stop()
    files = [link, rig.paths.interrupted, rig.paths.run / "control", rig.paths.internal / "workers"]
    for path in (*files, rig.paths.records.with_name("counters"), *rig.paths.run.glob("profiles/*")):
        path.unlink(missing_ok=True)
        damage(path)
    rig.start().run()
    status = rig.status()
    assert (os.readlink(link), status.profiles, status.problems, live_marks(rig.paths)) == (
        agent_id,
        ("profile",),
        (),
        [],
    )
