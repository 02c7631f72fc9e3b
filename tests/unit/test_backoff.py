"""Pauses between retries."""

import threading

import pytest

from task_agent.backoff import Backoff


def test_pauses_double_up_to_the_limit_and_start_again_after_a_reset():
    pauses = []
    backoff = Backoff(1, 5, sleep=pauses.append)
    for _ in range(5):
        backoff.wait()
    backoff.reset()
    backoff.wait()
    assert pauses == [1, 2, 4, 5, 5, 1]


def test_a_long_outage_does_not_overflow():
    backoff = Backoff(0.1, 30)
    assert [backoff.next_s() for _ in range(5000)][-1] == 30


def test_jitter_takes_off_at_most_half():
    backoff = Backoff(8, 8, jitter=True)
    pauses = {backoff.next_s() for _ in range(100)}
    assert len(pauses) > 1
    assert all(4 <= pause <= 8 for pause in pauses)


@pytest.mark.timeout(10)
def test_an_event_cancels_the_pause():
    cancelled = threading.Event()
    threading.Timer(0.01, cancelled.set).start()
    Backoff(3600, 3600, sleep=cancelled.wait).wait()
