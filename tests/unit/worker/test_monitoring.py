"""Timeouts and graces go by the boot's clock, whatever is done to the wall's."""

import pytest

from task_agent.backend import Exited, Reason

HOUR_S = 3600


def let_it_look(bench, id):
    """Returns once the attempt has had several chances to act."""
    looks = bench.engine.calls["inspect"].count(id)
    bench.until(lambda: bench.engine.calls["inspect"].count(id) > looks + 5, step_s=0.5)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("jump_s", [2 * HOUR_S, -2 * HOUR_S])
def test_a_step_of_the_wall_clock_moves_no_timeout(bench, jump_s, restarts):
    bench.run("1.1", timeout_s=HOUR_S)
    bench.clock.step_wall(jump_s)
    if restarts:
        bench.start_worker()
    let_it_look(bench, "1.1")
    assert not bench.engine.calls["stop"]
    bench.clock.advance(HOUR_S)
    assert bench.outcome("1.1").reason is Reason.TIMEOUT


@pytest.mark.parametrize("jump_s", [2 * HOUR_S, -2 * HOUR_S])
def test_a_step_of_the_wall_clock_moves_no_grace(bench, jump_s):
    bench.run("1.1", {"stop_grace_s": HOUR_S})
    bench.engine.ignores_sigterm.add("1.1")
    bench.abort("1.1")
    bench.until(lambda: bench.engine.calls["stop"])
    bench.clock.step_wall(jump_s)
    bench.start_worker()
    let_it_look(bench, "1.1")
    assert not bench.engine.calls["kill"]
    bench.clock.advance(HOUR_S)
    assert bench.outcome("1.1").exit_code == 137


def test_a_second_abort_shortens_the_grace(bench):
    bench.run("1.1")
    bench.engine.ignores_sigterm.add("1.1")
    bench.abort("1.1")
    bench.until(lambda: bench.engine.calls["stop"])
    bench.abort("1.1", grace_s=0)
    assert bench.outcome("1.1").exit_code == 137


def test_a_delayed_stop_lets_the_task_end_by_itself(bench):
    bench.run("1.1")
    bench.abort("1.1", delay_s=HOUR_S)
    let_it_look(bench, "1.1")
    assert bench.finish("1.1").reason is Reason.ABORTED
    assert not bench.engine.calls["stop"]


def test_a_task_that_ended_in_time_while_no_worker_watched_did_not_time_out(bench):
    bench.run("1.1", timeout_s=HOUR_S)
    with bench.worker_dead():
        bench.engine.end("1.1", Exited(0))
        bench.clock.advance(2 * HOUR_S)
    assert bench.outcome("1.1").reason is Reason.SUCCESS


def test_a_cluster_task_keeps_its_timeout_across_a_reboot(bench):
    bench.backend.places_tasks, bench.backend.runs_on_host = True, False
    bench.run("1.1", timeout_s=HOUR_S)
    with bench.worker_dead():
        bench.clock.advance(HOUR_S / 2)
        bench.clock.reboot()
    let_it_look(bench, "1.1")
    assert not bench.engine.calls["stop"]
    bench.clock.advance(HOUR_S / 2)
    assert bench.outcome("1.1").reason is Reason.TIMEOUT
