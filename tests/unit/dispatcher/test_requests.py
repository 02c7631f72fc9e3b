"""Sweeps, requests that name many tasks, ids' prefixes, and what a queue allows."""

import json
import os

import pytest

from task_agent.dispatcher.coroutines import CHUNK
from task_agent.model.attempt import Reason
from task_agent.model.errors import TaskAgentError
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec


def sweep(size, **fields):
    return m.Submit(os.urandom(8).hex(), spec("echo", "{n}"), sweep={"n": tuple(map(str, range(size)))}, **fields)


@pytest.fixture
def drained(rig):
    rig.start().call(m.Drain(True))
    return rig


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("out/{lr}", "out/0.1"),
        ("out/${lr}", "out/${lr}"),
        ("{{lr}} {other} {} { lr } {lr", "{{lr}} {other} {} { lr } {lr"),
        ('{"lr":{lr}}', '{"lr":0.1}'),
        ("${LR:-{lr}}", "${LR:-0.1}"),
        ("{lr}{next}", "0.1{lr}"),
    ],
)
def test_a_value_is_put_in_only_for_its_key_in_plain_braces(drained, written, filled):
    [task] = drained.call(m.Submit("token", spec(written), sweep={"lr": ("0.1",), "next": ("{lr}",)})).ids
    assert drained.show(task).command == (filled,)


def test_a_task_is_stored_with_its_owner_project_sweep_and_values(drained):
    drained.call(m.Submit("token", spec("{a}{b}"), sweep={"a": ("1", "2"), "b": ("x", "y")}, project="/project"))
    rows = drained.dispatcher.store.db.rows("SELECT owner, project, sweep, params FROM tasks")
    assert {row[:3] for row in rows} == {(os.getuid(), "/project", 1)}
    assert ["".join(json.loads(row[3].splitlines()[0]).values()) for row in rows] == ["1x", "1y", "2x", "2y"]


def test_other_requests_are_answered_while_a_sweep_is_written_and_a_restart_finishes_it(drained):
    request = sweep(8 * CHUNK)
    sent = drained.send(request)
    queued = drained.until(lambda: drained.status().queues[0].queued)
    assert (queued < 8 * CHUNK, drained.has_reply(sent)) == (True, False)
    drained.stop()
    drained.start().until(lambda: drained.status().queues[0].queued == 8 * CHUNK)
    assert drained.call(request).ids == tuple(map(str, range(1, 8 * CHUNK + 1)))
    assert (drained.show("8000").command, drained.submit()) == (("echo", "7999"), "8001")


def test_abort_wait_and_rm_take_work_in_proportion_to_the_tasks(drained):
    def steps_for(size):
        """SQLite's own instructions are counted, which no other load on the machine changes."""
        steps = []
        drained.dispatcher.store.db._db.set_progress_handler(lambda: steps.append(1), 1000)
        first = drained.call(sweep(size)).ids
        second = drained.call(sweep(size, after=first)).ids
        assert len(drained.call(m.ListTasks(limit=size))) == size
        drained.call(m.Abort(first))
        reasons = [task.reason for task in drained.call(m.WaitTasks(first + second))]
        assert reasons == [Reason.ABORTED] * size + [Reason.DEPENDENCY_FAILED] * size
        drained.remove(*first, *second)
        return len(steps)

    assert steps_for(2400) < 5 * steps_for(600)
    assert [drained.dispatcher.store.db.value(f"SELECT count(*) FROM {t}") for t in ("sweeps", "dependencies")] == [
        0,
        0,
    ]


def test_no_task_of_a_long_abort_starts_before_its_turn_to_be_aborted(rig):
    rig.start().call(m.Drain(True))
    tasks = rig.call(sweep(3 * CHUNK)).ids
    aborting = rig.send(request := m.Abort(tasks))
    rig.call(m.Drain(False))
    rig.reply(aborting, request)
    rig.settle()
    assert rig.launched == []


def test_a_unique_prefix_of_a_servers_id_names_the_task(rig, source):
    rig.configure(default="", remote="source = scripted\nslots = 3")
    source.waiting["remote"] = ["12345678abcdef0123456789", "abc111", "abc222"]
    rig.start().until(lambda: len(rig.launched) == 3)
    assert (rig.show("12345678").id[:10], rig.show("abc1").id) == ("12345678ab", "abc111")
    with pytest.raises(TaskAgentError, match="abc111, abc222"):
        rig.call(m.Abort(("abc",)))
    with pytest.raises(TaskAgentError, match="no task '12'"):
        rig.remove("12")
    assert rig.show(rig.submit(after=["abc2"])).after == ("abc222",)
    rig.call(m.Abort(("abc1",)))
    assert [task.id for task in rig.call(m.WaitTasks(("abc1",)))] == ["abc111"]
    rig.settle()
    rig.remove("abc1")
    assert rig.show("abc").id == "abc222"


@pytest.mark.parametrize("where", ["", "backend = slurm"])
def test_a_task_gets_no_more_gpus_than_its_queue_allows(rig, where):
    rig.configure(gpus=list("0123"), default=f'gpu_pool = ["0,1,2,3"]\nmax_gpus_per_task = 2\n{where}', other="")
    rig.start().submit(gpus=2)
    for gpus in (3, -1):
        with pytest.raises(TaskAgentError, match="gives a task"):
            rig.submit(gpus=gpus)


def test_a_sources_spec_cannot_ask_for_more_gpus_than_its_offer_could(rig, source):
    rig.configure(
        gpus=list("0123"), default="", remote='source = scripted\ngpu_pool = ["0,1,2,3"]\nmax_gpus_per_task = 2'
    )
    source.waiting["remote"], source.broken["gpus"] = ["abc"], 4
    assert (rig.start().states(), rig.launched) == ({"abc": "setup-failed"}, [])


@pytest.mark.parametrize("restarts", [False, True])
def test_a_removed_queue_is_named_with_its_stranded_tasks_and_a_queue_without_gpus_says_so(rig, restarts):
    rig.configure(gpus=["0"])
    for _ in range(3):
        (rig if rig.dispatcher else rig.start()).submit()
    rig.configure(gpus=["0"], urgent="priority = 10")
    if restarts:
        rig.stop()
    [notice] = rig.start().status().notices if restarts else rig.call(m.Reload())
    assert ('"default" has been removed' in notice, "strands task 2, 3" in notice) == (True, True)
    assert "no GPU" in rig.call(m.Submit("plain", spec())).notices[0]
    assert rig.call(m.Submit("on purpose", spec(gpus=0))).notices == ()


def test_a_reload_names_a_task_that_no_longer_fits_and_an_empty_queue_that_is_gone(rig):
    rig.configure(gpus=["0", "1"], default="gpu_groups = auto", idle="")
    rig.start().call(m.Drain(True))
    rig.submit(gpus=2)
    rig.configure(gpus=["0", "1"], default='gpu_groups = ["0"]')
    removed, stranded = rig.call(m.Reload())
    assert (removed, stranded[:18]) == ('the queue "idle" has been removed', "task 1 is stranded")
