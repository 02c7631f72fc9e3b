"""A backend that raises or hangs for one attempt costs no other attempt anything, and leaves no GPU leased."""

import logging
import urllib.error

import pytest

from task_agent.backend import BackendUnavailable, Exited, PrepareFailed, Reason, Running
from task_agent.model.attempt import Facts
from task_agent.model.settings import Hooks
from task_agent.node.attempts.processes import Unkillable
from task_agent.node.environment import inherited_environment
from task_agent.plugins import source_conventions


class OverQuota(PrepareFailed):
    reason = "a plugin's own text"


ERRORS = [
    OverQuota("over quota"),
    urllib.error.HTTPError("http://localhost/x", 503, "Service Unavailable", {}, None),  # its `reason` is text
    KeyError("x"),
    SystemExit(2),
    OSError("a name that is no text: \udcff"),
]


def misbehave(bench, method, attempt, how):
    bench.engine.faults[method, attempt] = bench.engine.hang if how == "hangs" else RuntimeError("out of order")


@pytest.mark.parametrize("method", ["prepare", "start"])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_any_error_of_the_setup_fails_that_attempt_and_frees_its_gpus(bench, method, error):
    bench.engine.faults[method, "1.1"] = error
    bench.assign("1.1")
    assert bench.outcome("1.1").reason is Reason.SETUP_FAILED
    assert bench.progress("1.1").setups == 1
    assert not bench.attempts["1.1"].holds_gpus


def test_each_line_of_the_log_names_the_task(bench, caplog):
    def complain():
        logging.getLogger("plugin").warning("%d%% done", 50)
        raise KeyError("x")

    bench.engine.faults["prepare", "7.2"] = complain
    bench.assign("7.2")
    bench.outcome("7.2")
    assert caplog.messages == ["task 7, attempt 2: 50% done", "task 7, attempt 2: its setup failed: KeyError('x')"]


def test_a_secret_in_an_error_is_not_shown(bench):
    bench.engine.faults["prepare", "1.1"] = BackendUnavailable("no login with CANARY123456")
    bench.assign("1.1", environment={"HF_TOKEN": "CANARY123456"})
    assert bench.until(lambda: bench.progress("1.1").waiting) == "no login with ********"


def test_an_engine_that_is_away_is_waited_for_and_blames_nobody(bench):
    bench.engine.faults["prepare", "1.1"] = BackendUnavailable("it is away")
    bench.assign("1.1")
    bench.until(lambda: len(bench.engine.calls["prepare"]) > 25, step_s=1)
    bench.engine.recover()
    bench.until(lambda: bench.progress("1.1").started_at, step_s=1)
    assert bench.finish("1.1").reason is Reason.SUCCESS


def test_a_worker_that_is_out_of_descriptors_blames_nobody(bench):
    bench.engine.faults["prepare", "1.1"] = OSError(24, "Too many open files")
    bench.assign("1.1")
    bench.waits("1.1", "too many open files")
    bench.engine.recover()
    bench.until(lambda: bench.progress("1.1").started_at, step_s=1)


def test_a_worker_that_is_out_of_descriptors_still_withholds_git_logins(bench, monkeypatch):
    monkeypatch.setenv("CLEARML_AGENT_GIT_PASS", "git-password")
    source_conventions.cache_clear()
    bench.start_worker()
    monkeypatch.setattr("task_agent.plugins.entry_points", lambda group: [])  # its answer if it can open no folder
    assert "CLEARML_AGENT_GIT_PASS" not in inherited_environment()


def test_a_setup_that_hangs_ends_at_its_timeout_and_never_launches(bench):
    misbehave(bench, "prepare", "1.1", "hangs")
    bench.assign("1.1", {"setup_timeout_s": 100})
    bench.until(lambda: bench.engine.calls["prepare"])
    assert "setup_timeout" in bench.outcome("1.1", step_s=5).message
    bench.engine.recover()
    bench.run("2.1")
    assert bench.engine.calls["start"] == ["2.1"]


def test_any_number_of_hung_setups_hold_up_no_other(bench):
    for task in range(1, 41):
        misbehave(bench, "prepare", f"{task}.1", "hangs")
        bench.assign(f"{task}.1")
    bench.assign("41.1")
    bench.until(lambda: bench.progress("41.1").started_at, step_s=1)


def test_a_start_that_hangs_past_an_abort_is_ended_with_its_worker(bench):
    misbehave(bench, "start", "1.1", "hangs")
    bench.assign("1.1")
    bench.until(lambda: bench.engine.calls["start"])
    bench.abort("1.1")
    bench.until(lambda: bench.restarts, step_s=1)
    assert bench.attempts["1.1"].holds_gpus
    bench.start_worker()
    assert bench.outcome("1.1").reason is Reason.ABORTED
    assert bench.engine.calls["start"] == ["1.1"]


@pytest.mark.parametrize("how", ["raises", "hangs"])
@pytest.mark.parametrize("methods", [("stop", "kill"), ("inspect",)], ids="-".join)
def test_the_others_keep_their_results_timeouts_and_aborts(bench, methods, how):
    for id in ("1.1", "2.1", "3.1"):
        bench.run(id, {"stop_grace_s": 1e6})
    bench.run("4.1", timeout_s=100)
    for method in methods:
        misbehave(bench, method, "1.1", how)
    bench.abort("1.1")
    bench.until(lambda: "1.1" in bench.engine.calls["stop"])
    bench.engine.end("2.1", Exited(0, by_itself=True))
    bench.abort("3.1")
    reasons = [bench.outcome(id, step_s=1).reason for id in ("2.1", "3.1", "4.1")]
    assert reasons == [Reason.SUCCESS, Reason.ABORTED, Reason.TIMEOUT]
    bench.abort("1.1", grace_s=0)
    assert bench.outcome("1.1", step_s=1).reason is Reason.ABORTED


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_a_running_task_outlasts_a_backend_that_fails_for_a_while(bench, how):
    bench.run("1.1")
    misbehave(bench, "inspect", "1.1", how)
    bench.waits("1.1", "its backend failed")
    bench.engine.faults.clear()  # a call that hung stays so
    bench.until(lambda: not bench.progress("1.1").waiting, step_s=1)
    assert bench.finish("1.1").reason is Reason.SUCCESS


@pytest.mark.parametrize("status", [None, Exited("zero"), Exited(1, reason="no such"), Running(Facts(python=3))])
def test_an_answer_of_the_wrong_type_spoils_no_report(bench, status):
    bench.run("1.1")
    bench.run("2.1")
    bench.engine.end("1.1", status)
    bench.until(lambda: bench.progress("1.1").waiting, step_s=1)
    assert bench.finish("2.1").reason is Reason.SUCCESS
    bench.engine.faults["kill", "1.1"] = RuntimeError("out of order")
    bench.abort("1.1", grace_s=0)
    assert bench.outcome("1.1", step_s=1).reason is Reason.ABORTED


def test_a_container_that_cannot_be_reached_keeps_its_gpus_until_it_is_destroyed(bench):
    bench.backend.runs_on_host = False
    bench.run("1.1")
    for method in ("kill", "destroy"):
        misbehave(bench, method, "1.1", "raises")
    bench.abort("1.1", grace_s=0)
    bench.until(lambda: len(bench.engine.calls["destroy"]) > 2, step_s=5)
    assert bench.attempts["1.1"].holds_gpus
    del bench.engine.faults["destroy", "1.1"]
    assert bench.outcome("1.1", step_s=1).reason is Reason.ABORTED


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_a_failed_clean_up_costs_no_result(bench, how):
    bench.run("1.1")
    misbehave(bench, "destroy", "1.1", how)
    bench.engine.end("1.1", Exited(0))
    assert bench.outcome("1.1", step_s=1).reason is Reason.SUCCESS


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_an_attempt_that_cannot_be_searched_for_is_not_run_again_and_can_be_aborted(bench, how):
    misbehave(bench, "start", "1.1", "raises")
    misbehave(bench, "find", "1.1", how)
    bench.assign("1.1")
    bench.until(lambda: len(bench.engine.calls["find"]) > 2, step_s=1)
    bench.abort("1.1")
    assert bench.outcome("1.1", step_s=1).reason is Reason.ABORTED
    assert bench.engine.calls["start"] == ["1.1"]


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_a_check_that_fails_is_a_problem_of_the_queue_until_it_passes(bench, how, monkeypatch):
    monkeypatch.setattr("task_agent.worker.backend_pool.PROBE_TIMEOUT_S", 0.1)
    misbehave(bench, "probe", None, how)
    bench.introduce()
    bench.until(lambda: "is unavailable" in (bench.problems.get("q") or ""))
    bench.engine.faults.clear()
    bench.until(lambda: bench.introduce() or bench.problems == {"q": None}, step_s=1)


def test_a_backend_that_no_longer_loads_fails_new_attempts_and_lets_old_ones_be_aborted(bench):
    bench.run("1.1")
    with bench.worker_dead():
        bench.backend.__init__ = lambda *_: 1 / 0
    bench.assign("2.1")
    assert bench.outcome("2.1").reason is Reason.SETUP_FAILED
    bench.waits("1.1", "division by zero")
    bench.abort("1.1")
    assert bench.outcome("1.1", step_s=5).reason is Reason.ABORTED


def test_a_process_that_sigkill_cannot_end_keeps_its_gpus_and_says_so(bench):
    bench.run("1.1")
    bench.run("2.1")
    bench.backend.stop = lambda *_: None
    bench.abort("1.1", grace_s=0)
    bench.waits("1.1", "SIGKILL and has not ended")
    assert bench.finish("2.1").reason is Reason.SUCCESS
    bench.engine.faults["destroy", "1.1"] = Unkillable([4242])
    bench.engine.end("1.1", Exited(137))
    bench.until(lambda: "process 4242" in bench.progress("1.1").waiting)
    assert bench.attempts["1.1"].holds_gpus
    bench.engine.recover()
    assert bench.outcome("1.1", step_s=1).reason is Reason.ABORTED


def test_any_number_of_slow_after_hooks_hold_up_no_other_attempt(bench, tmp_path):
    hooks = {"hooks": Hooks(after=f"echo >>{tmp_path}/begun; sleep 600")}
    ids = [f"{task}.1" for task in range(1, 21)]
    for id in ids:
        bench.run(id, hooks)
        bench.engine.end(id, Exited(0))
    bench.until(lambda: (tmp_path / "begun").exists() and len((tmp_path / "begun").read_text()) == len(ids))
    bench.run("21.1")
    assert bench.finish("21.1").reason is Reason.SUCCESS
    for id in ids:
        bench.abort(id)
    assert {bench.outcome(id).reason for id in ids} == {Reason.SUCCESS}
