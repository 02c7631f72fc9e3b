"""Requests that name many tasks, or name one by a prefix."""

import pytest

from task_agent.dispatcher.coroutines import CHUNK
from task_agent.model.attempt import Reason
from task_agent.model.errors import TaskAgentError
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import sweep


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
