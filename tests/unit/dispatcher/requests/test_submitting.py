"""What a submit stores, and what a queue allows."""

import json
import os

import pytest

from task_agent.dispatcher.coroutines import CHUNK
from task_agent.model.errors import TaskAgentError
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec, sweep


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
