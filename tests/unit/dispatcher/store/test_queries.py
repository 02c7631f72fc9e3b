"""What the database keeps about a task, and the order of a queue."""

import pytest

from task_agent.dispatcher.store import NewTask, Store, Submission
from task_agent.model.resources import ResourceRequest
from tests.unit.dispatcher.rig import spec


@pytest.fixture
def store(rig):
    """Tasks 1 to 3 ask for no particular number of GPUs, and task 4 for two."""
    rig.paths.create()
    store = Store(rig.paths)
    tasks = [NewTask(seq, str(seq), spec(gpus=gpus)) for seq, gpus in enumerate([None, None, None, 2], 1)]
    with store.transaction():
        store.add_tasks(tasks, Submission("local", "q", 0), batch=1)
    yield store
    store.close()


def test_each_request_for_resources_has_a_head_of_its_own(store):
    assert store.heads("q") == [("1", ResourceRequest(None)), ("4", ResourceRequest(2))]


@pytest.mark.parametrize(
    ("change", "heads"),
    [
        ("priority = 1 WHERE id = '3'", ["3", "4"]),
        ("priority = 1 WHERE id = '4'", ["4", "1"]),
        ("position = 0 WHERE id = '2'", ["2", "4"]),
        ("held = 1 WHERE id = '1'", ["2", "4"]),
    ],
)
def test_the_stored_priority_position_and_hold_order_the_queue(store, change, heads):
    store.db.run(f"UPDATE tasks SET {change}")
    assert [task for task, _ in store.heads("q")] == heads
