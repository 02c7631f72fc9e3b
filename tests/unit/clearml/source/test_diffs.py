"""Where a clone finds uncommitted changes that were too large for the task. These run against a real server too."""

import json
import time

import pytest

from task_agent.clearml.config.server import Server
from task_agent.clearml.source.api import ClearmlApi
from task_agent.clearml.source.diffs import with_inherited_diff
from task_agent.clearml.source.documents import DIFF_ARTIFACT, OVERSIZED
from task_agent.model.errors import InvalidSpec
from tests.rigs.clearml import REAL_CONFIG, Clearml


@pytest.fixture
def server(stand_in):
    return Clearml() if REAL_CONFIG else stand_in


def original(server, diff, entry_point="train.py", uploaded_in_s=-60, **fields):
    task = server.create(OVERSIZED, {"repository": "https://git.test/a.git", "entry_point": entry_point}, **fields)
    artifact = {"key": DIFF_ARTIFACT, "type": "text", "uri": diff, "timestamp": int(time.time() + uploaded_in_s)}
    server.call("tasks.add_or_update_artifacts", task=task, artifacts=[artifact])
    return task


def clone(server, task, **fields):
    return server.call("tasks.clone", task=task, **fields)["id"]


def diffs_of(server, task):
    document = with_inherited_diff(ClearmlApi(Server.of(server.config)), server.task(task))
    return [artifact["uri"] for artifact in document["execution"]["artifacts"]]


def test_clones_of_clones_take_the_originals(server):
    task = original(server, "ours")
    first = clone(server, task)
    family = (task, first, clone(server, first), clone(server, first, new_task_parent=first))
    assert [diffs_of(server, each) for each in family] == [["ours"]] * 4


def test_the_parent_of_the_original_is_not_taken_for_it(server):
    task = original(server, "ours", parent=original(server, "theirs", "prepare.py"))
    assert diffs_of(server, clone(server, task)) == ["ours"]


def test_a_step_takes_its_base_tasks_and_not_its_pipelines(server):
    base = original(server, "ours")
    steps = {"train": {"base_task_id": base}, "test": {"base_task_id": original(server, "other", "test.py")}}
    configuration = {"Pipeline": {"name": "Pipeline", "value": json.dumps(steps)}}
    pipeline = original(server, "theirs", "pipeline.py", configuration=configuration)
    assert diffs_of(server, clone(server, base, new_task_parent=pipeline)) == ["ours"]


def test_what_a_later_run_uploaded_is_not_taken(server):
    assert diffs_of(server, clone(server, original(server, "later", uploaded_in_s=3600))) == []


def test_an_uploader_whose_clock_is_ahead_does_no_harm(server):
    task = original(server, "ours", uploaded_in_s=3600)
    server.call("tasks.started", task=task)
    assert diffs_of(server, clone(server, task)) == ["ours"]


def test_two_possible_originals_are_refused(server):
    task = original(server, "ours", parent=original(server, "an earlier run's"))
    with pytest.raises(InvalidSpec, match=task):
        diffs_of(server, clone(server, task))
