import pytest

from task_agent.threads import in_background
from task_agent.worker import sync_batching
from task_agent.worker.sync_batching import SyncBatcher


@pytest.fixture
def batcher(monkeypatch):
    monkeypatch.setattr(sync_batching, "INTERVAL_S", 1e9)
    return SyncBatcher()


def test_a_lone_attempt_syncs_at_once(batcher):
    batcher.note_setup("1.1")
    batcher.note_finished("1.1")
    assert in_background(batcher.wait_for_batch).result(30) is None


def test_a_sync_waits_for_the_checkouts_of_new_attempts_to_go(batcher):
    batcher.note_setup("2.1")
    batcher.note_setup("3.1")
    waiting = in_background(batcher.wait_for_batch)
    batcher.note_finished("2.1")
    with pytest.raises(TimeoutError):
        waiting.result(0.1)
    batcher.note_finished("3.1")
    assert waiting.result(30) is None


def test_an_attempt_that_goes_on_delays_a_sync_only_until_the_next_interval(batcher, monkeypatch):
    monkeypatch.setattr(sync_batching, "INTERVAL_S", 0.05)
    batcher.note_setup("2.1")
    assert in_background(batcher.wait_for_batch).result(30) is None
