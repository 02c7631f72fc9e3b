"""Aborts, timeouts and hooks, and recovery from whatever dies."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from task_agent.backend.suite import processes_with
from tests.support.waiting import wait_for

FORKS_FAIL = """\
import os, sys
failures, fork = list(range(5)), os.fork
def failing_fork():
    if failures:
        raise BlockingIOError(failures.pop())
    return fork()
if "task_agent.supervisor" in sys.orig_argv:
    os.fork = failing_fork
"""
SAVES = """\
import signal, sys, time
def save(*_):
    open("checkpoint", "w").write("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("begun")
time.sleep(600)
"""


def test_abort_lets_a_handler_save_and_outranks_its_exit_code(agent):
    agent.write("train.py", SAVES)
    task = agent.submit("--retries", "2", "--", "sh", "-c", "python train.py; echo wrapper")
    agent.wait_for_output(task, "begun")
    agent("abort", task)
    ended = agent.wait(task)
    assert (ended["state"], ended["reason"], ended["attempts"]) == ("stopped", "aborted", 1)
    assert Path(ended["workdir"], "checkpoint").read_text() == "saved"


def test_a_timeout_kills_after_the_grace(agent):
    agent.queue("default", "stop_grace = 200ms")
    agent("run", "--timeout", "1s", "--", "sh", "-c", "trap '' TERM; sleep 600", code=None)
    ended = agent.show(1)
    assert (ended["state"], ended["reason"]) == ("failed", "timeout")
    assert ended["exit_code"] in (137, 143)  # on a crowded machine, the trap may not be set yet


def test_a_stop_that_comes_after_the_commands_own_end_changes_no_result(agent):
    leftover = "trap 'echo orphaned' TERM; touch ready; while :; do sleep 0.05; done"
    task = agent.submit("sh", "-c", f"({leftover}) & until [ -e ready ]; do sleep 0.02; done")
    agent.wait_for_output(task, "orphaned")
    agent("abort", task)
    assert agent.wait(task)["state"] == "completed"


def test_abort_while_queued_and_during_setup_with_the_hooks_told(agent):
    token, told = f"600.{os.getpid()}", agent.root / "told"
    after = f"echo $TASK_AGENT_TASK_ID $TASK_AGENT_STATE $TASK_AGENT_REASON >>{told}"
    agent.queue("default", f'hooks {{ before = "sleep {token}", after = "{after}" }}')
    preparing, queued = agent.submit("echo", "ran"), agent.submit("echo", "ran")
    wait_for(lambda: processes_with(token), "the hook")
    agent("abort", queued, preparing)
    assert [agent.wait(task)["reason"] for task in (preparing, queued)] == ["aborted", "aborted"]
    assert agent.log(preparing) + agent.log(queued) == ""
    wait_for(lambda: not processes_with(token), "the hook to be killed")

    agent.queue("default", f'hooks {{ before = """\ntest $TASK_AGENT_TASK_ID != 3\ntrue""", after = "{after}" }}')
    agent("reload")
    assert "hooks.before exited with code 1" in agent("run", "true", code=1).stderr
    agent("run", "false", code=1)
    assert told.read_text().splitlines() == ["1 stopped aborted", "3 failed setup-failed", "4 failed exit-code"]


def test_hooks_leave_nothing_running_and_an_abort_ends_the_after_hook(agent):
    before, after = f"601.{os.getpid()}", f"602.{os.getpid()}"
    agent.queue("default", f'hooks {{ before = "sleep {before} &", after = "sleep {after}" }}')
    task = agent.submit("true")
    wait_for(lambda: processes_with(after), "the hook")
    agent("abort", task)
    agent("wait", task)
    assert processes_with(before) + processes_with(after) == []


def test_a_setup_whose_tool_is_killed_is_done_again_but_not_for_ever(agent):
    agent.queue("default", 'hooks.before = "if mkdir $TASK_AGENT_OUTPUT_DIR/once; then kill -9 $$; fi"')
    agent.queue("always", 'hooks.before = "kill -9 $$"')
    assert agent("run", "true").stderr.count("setting up again") == 1
    assert agent("run", "-q", "always", "true", code=1).stderr.count("setting up again") == 2


def test_setup_has_a_deadline(agent):
    agent.queue("default", 'setup_timeout = 1s\nhooks.before = "sleep 600"')
    assert "setup_timeout" in agent("run", "true", code=1).stderr


@pytest.mark.parametrize("victim", ["supervisor", "dispatcher", "worker", "stop"])
def test_a_task_outlives_the_agent_with_its_log_and_exit_code(agent, gates, victim):
    task, queued = gates.submit("a"), agent.submit("true")
    gates.wait_started("a")
    status = agent.json("status")
    pids = {name: status[name]["pid"] for name in ("supervisor", "dispatcher")} | {
        "worker": status["workers"][0]["pid"]
    }
    if victim == "stop":
        agent("daemon", "--stop")
        assert agent.show(queued)["waiting"] == "the daemon is not running"
        agent("status", code=1)
    else:
        os.kill(pids[victim], signal.SIGKILL)
    gates.release("a", 7)
    ended = agent.wait(task)
    assert (ended["reason"], ended["exit_code"], ended["attempts"]) == ("exit-code", 7, 1)
    assert agent.log(task) == "begun\nended\n"
    agent("wait", queued)
    assert gates.order() == ["a"]
    assert [worker["name"] for worker in agent.json("status")["workers"]] == ["cpu"]


def test_after_a_power_cut_interrupted_tasks_follow_on_interrupt(agent, gates):
    agent.queue("default", "slots = 2")
    agent.queue("again", "slots = 2\non_interrupt = requeue")
    failing, requeued = gates.submit("a"), gates.submit("b", "-q", "again")
    queued = agent.submit("true")
    gates.wait_started("a", "b")
    agent.kill_all()
    gates.release("b")
    assert (agent.wait(failing)["state"], agent.show(failing)["reason"]) == ("failed", "interrupted")
    assert (agent.wait(requeued)["state"], agent.show(requeued)["attempts"]) == ("completed", 2)
    agent("wait", queued)


def test_a_shutdown_interrupts_even_a_task_that_exits_0(agent):
    agent.write("train.py", SAVES)
    agent.queue("default", "slots = 2")
    by_shim, by_drain = agent.submit("train.py", token := f"token{os.getpid()}"), agent.submit("train.py")
    for task in (by_shim, by_drain):
        agent.wait_for_output(task, "begun")
    psutil.Process(processes_with(token)[0].ppid()).terminate()
    agent.wait(by_shim)
    agent("drain", "--interrupt")
    assert [(task["reason"], task["exit_code"]) for task in agent.json("ls")] == [("interrupted", 0)] * 2


def test_a_second_daemon_is_refused_and_a_bad_file_keeps_the_first_from_starting(agent):
    agent.queue("default", "backend = dokcer")
    assert "did you mean docker?" in agent("run", "true", code=1).stderr
    agent.queue("default", "")
    daemon = agent.popen("daemon")
    wait_for(lambda: agent("status", code=None).returncode == 0)
    assert "already running" in agent("daemon", code=1).stderr
    assert "already running" in agent("daemon", "--detached", code=1).stderr
    agent.queue("more", "")
    daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: len(agent.json("status")["queues"]) == 2, "the reload")
    daemon.terminate()
    assert daemon.wait() == 0
    wait_for(lambda: not agent.processes(), "the daemon's children to end")


def test_the_dispatcher_comes_up_although_forks_fail_for_a_while(agent):
    """circus gives up after five. The failures are made up, as Python starts."""
    (agent.root / "sitecustomize.py").write_text(FORKS_FAIL)
    agent.env["PYTHONPATH"] = str(agent.root)
    agent("daemon", "--detached")
    assert agent("run", "echo", "ran").stdout == "ran\n"
