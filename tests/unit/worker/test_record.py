"""Whatever has become of an attempt's record, the attempt runs once and ends truly."""

import pytest
from msgspec.structs import replace

from task_agent.backend import Exited, Reason
from task_agent.model.attempt import Progress
from task_agent.node.attempts import live_attempts

DAMAGE = {
    "deleted": None,
    "empty": b"",
    "zeroed": b"\0" * 200,
    "cut short": b'{"attempt":"1.1","boot',
    "not text": b'{"attempt":"\xff"}',
    "a list": b"[1]",
    "a task's own": b'{"epoch": 3}',
    "another attempt's": b'{"attempt":"2.1","outcome":{"reason":"success"},"ended_at":1}',
}


def damage(bench, id, kind):
    """The dispatcher's copy is lost too, as when it was killed before it heard of the launch."""
    path = bench.folder(id).progress
    path.unlink() if DAMAGE[kind] is None else path.write_bytes(DAMAGE[kind])
    bench.attempts[id] = replace(bench.attempts[id], progress=Progress(boot_id=bench.clock.boot_id()))


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_running_task_is_found_again(bench, kind):
    bench.run("1.1")
    (bench.folder("1.1").code / "model.pt").write_text("weights")
    with bench.worker_dead():
        damage(bench, "1.1", kind)
    bench.until(lambda: bench.progress("1.1").started_at)
    assert bench.finish("1.1", code=3).exit_code == 3
    assert bench.engine.calls["start"] == ["1.1"]
    assert (bench.folder("1.1").code / "model.pt").read_text() == "weights"


@pytest.mark.parametrize("kind", ["empty", "deleted"])
def test_a_task_whose_result_went_with_its_record_is_not_run_again_and_keeps_its_files(bench, kind):
    bench.run("1.1")
    (bench.folder("1.1").code / "model.pt").write_text("weights")
    bench.finish("1.1")
    with bench.worker_dead():
        damage(bench, "1.1", kind)
    outcome = bench.outcome("1.1")
    assert (outcome.reason, "damaged" in outcome.message) == (Reason.INTERRUPTED, True)
    assert bench.progress("1.1").handle, "or it would be requeued as never started"
    assert (bench.folder("1.1").code / "model.pt").read_text() == "weights"


def test_an_ended_attempt_that_is_sent_again_is_only_reported_again(bench):
    bench.run("1.1")
    bench.finish("1.1", code=3)
    with bench.worker_dead():
        bench.attempts["1.1"] = replace(bench.attempts["1.1"], progress=Progress())
    assert bench.outcome("1.1").exit_code == 3
    assert bench.engine.calls["start"] == bench.engine.calls["destroy"] == ["1.1"]


def test_a_live_attempt_can_be_found_without_the_database(bench):
    bench.run("1.1")
    bench.run("2.1")
    bench.engine.end("1.1", Exited(0))
    bench.outcome("1.1")
    assert [(each.id, each.spec) for each in live_attempts.registered(bench.paths)] == [
        ("2.1", bench.attempts["2.1"].spec)
    ]
