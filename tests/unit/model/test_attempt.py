"""Combining stop requests, and facts."""

from task_agent.model.attempt import Facts, Reason, Stop


def test_the_shorter_grace_and_the_first_reason_apply():
    timeout, later = Stop(Reason.TIMEOUT, "late", delay_s=9), Stop(Reason.INTERRUPTED, "shutdown", grace_s=90)
    assert later.merged_with(timeout, queue_grace_s=60) == Stop(Reason.TIMEOUT, "late", grace_s=60, delay_s=0)


def test_an_abort_replaces_an_earlier_reason():
    merged = Stop(Reason.ABORTED, grace_s=0).merged_with(Stop(Reason.TIMEOUT), queue_grace_s=60)
    assert (merged.reason, merged.grace_s) == (Reason.ABORTED, 0)


def test_later_facts_add_to_those_of_the_setup():
    setup = Facts(commit="abc", python="3.11", substitutions=("a", "b"))
    merged = setup.merged_with(Facts(python="3.12", substitutions=("b", "c")))
    assert merged == Facts(commit="abc", python="3.12", substitutions=("a", "b", "c"))
