"""A source goes wrong, and only its own task or queue is held up."""

import pytest

from task_agent.dispatcher.sources import context as source_link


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


def test_a_local_task_that_cannot_be_claimed_fails_and_does_not_block_its_queue(mixed, monkeypatch):
    monkeypatch.setattr(source_link, "known_secrets", lambda spec, queue: {"true": []}[spec.command.args[0]])
    bad = mixed.start().submit("odd")
    mixed.run()
    assert (mixed.show(bad).reason, "KeyError" in mixed.show(bad).message) == ("setup-failed", True)
