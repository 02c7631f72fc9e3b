"""Outages, lost replies, crashes and tokens, between the dispatcher and the stand-in."""

import os
import signal
import threading

import pytest

from tests.rigs.clearml_endpoints import Refusal
from tests.rigs.clearml_server import SECRET
from tests.support.waiting import wait_for

QUICK = "clearml.claim_timeout = 3s"
COUNTER = """
import os, sys, time
for number in range(10**9):
    print("line", number)
    time.sleep(0.002)
    if os.path.exists(sys.argv[1]):
        break
"""


def problem(agent):
    return next(queue["problem"] for queue in agent.json("status")["queues"] if queue["name"] == "remote")


def kill_dispatcher(agent):
    os.kill(agent.json("status")["dispatcher"]["pid"], signal.SIGKILL)


def pause_after(server, endpoint):
    """Holds back the reply to the next such call. Returns an event for its arrival, and one that lets it go."""
    arrived, proceed = threading.Event(), threading.Event()
    server.fault(lambda request: (arrived.set(), proceed.wait(90)), endpoint)
    return arrived, proceed


def test_the_log_is_whole_through_every_kind_of_fault(agent, stand_in):
    server = stand_in.server
    stand_in.start(agent)
    task = stand_in.submit(COUNTER, {"entry_point": f"job.py {agent.root / 'enough'}"})

    def moves_on():
        size = len(stand_in.log(task))
        wait_for(lambda: len(stand_in.log(task)) > size, "the log to grow")

    stand_in.wait_for_output(task, "line 0")
    for action in (503, "reset", "drop", "expire", Refusal(500, 100, "General data error")):
        fault = server.fault(action, "events.add_batch")
        wait_for(lambda: fault.hits)  # noqa: B023
        moves_on()
    kill_dispatcher(agent)
    moves_on()
    with server.outage():
        wait_for(lambda: "cannot be reached" in problem(agent))
        (agent.root / "enough").touch()
        assert agent.wait(task)["state"] == "completed"
        kill_dispatcher(agent)
    server.fault("drop", "tasks.completed")
    assert stand_in.wait(task)["status"] == "completed"
    assert [line for line in stand_in.log(task).splitlines() if "line " in line] == agent.log(task).splitlines()


def test_fast_lines_all_arrive(agent, stand_in):
    stand_in.start(agent)
    task = stand_in.submit("for number in range(200_000): print(number)")
    assert stand_in.wait(task)["status"] == "completed"
    assert [line for line in stand_in.log(task).splitlines() if line.isdigit()] == list(map(str, range(200_000)))


def test_a_dead_server_and_a_wrong_key_are_told_apart_and_delay_no_local_task(agent, stand_in):
    agent.queue("default")
    stand_in.config["api"]["credentials"]["secret_key"] = "mistyped"
    hang = stand_in.server.fault("hang", times=1000)
    stand_in.start(agent)
    agent("run", "--", "true")
    with stand_in.server.outage():
        hang.release()
        wait_for(lambda: "cannot be reached" in problem(agent))
    wait_for(lambda: "refuses the credentials" in problem(agent))
    assert "); create new ones" in agent("status").stdout
    stand_in.config["api"]["credentials"]["secret_key"] = SECRET
    stand_in.serve(agent, "clearml.queue = later")
    agent("reload")
    wait_for(lambda: "has no queue 'later'" in problem(agent))
    assert stand_in.wait(stand_in.submit("pass", queue=stand_in.create_queue("later")))["status"] == "completed"


def test_a_claim_that_meets_a_fault_runs_the_task_once(agent, stand_in, gates):
    stand_in.start(agent, QUICK)
    faults = [("drop", "queues.get_next_task"), (502, "queues.get_next_task"), ("drop", "tasks.started")]
    faults += [("reset", "tasks.get_by_id"), ("drop", "tasks.edit")]
    for number, (action, endpoint) in enumerate(faults):
        fault = stand_in.server.fault(action, endpoint)
        gates.release(name := f"t{number}")
        assert stand_in.wait(stand_in.submit_gated(gates, name))["status"] == "completed"
        assert fault.hits
    assert gates.order() == [f"t{number}" for number in range(len(faults))]


@pytest.mark.parametrize("endpoint", ["queues.get_next_task", "tasks.started"])
def test_a_crash_while_claiming_strands_nothing(agent, stand_in, gates, endpoint):
    arrived, proceed = pause_after(stand_in.server, endpoint)
    stand_in.start(agent, QUICK)
    task = stand_in.submit_gated(gates, "a")
    wait_for(arrived.is_set)
    agent.kill_all()
    proceed.set()
    gates.release("a")
    agent("daemon", "--detached")
    assert stand_in.wait(task)["status"] == "completed"
    assert gates.order() == ["a"]


def test_a_pop_of_unknown_outcome_leaves_the_task_to_the_winner(agent, stand_in, gates):
    lost = stand_in.server.fault("late", "queues.get_next_task")
    stand_in.server.fault(503, "queues.get_next_task", times=1000)
    stand_in.start(agent, "clearml.claim_timeout = 20s")
    task = stand_in.submit_gated(gates, "theirs")
    wait_for(lambda: lost.hits)
    assert stand_in.call("queues.get_next_task", queue=stand_in.queue)["entry"]["task"] == task
    stand_in.call("tasks.started", task=task)
    stand_in.server.calm()
    gates.release("ours")
    assert stand_in.wait(stand_in.submit_gated(gates, "ours"))["status"] == "completed"
    assert (gates.order(), stand_in.status(task), stand_in.entries()) == (["ours"], "in_progress", [])


@pytest.mark.parametrize("endpoint", ["queues.get_next_task", "tasks.started"])
def test_a_task_that_is_stopped_while_it_is_claimed_never_runs(agent, stand_in, gates, endpoint):
    stand_in.server.fault(lambda request: stand_in.call("tasks.stop", task=request["task"]), endpoint)
    gates.release("stopped"), gates.release("next")
    stopped, following = (stand_in.submit_gated(gates, name) for name in ("stopped", "next"))
    stand_in.start(agent)
    assert stand_in.wait(following)["status"] == "completed"
    assert (stand_in.status(stopped), gates.order()) == ("stopped", ["next"])


def test_a_refused_requeue_fails_the_task_with_the_servers_words(agent, stand_in):
    stand_in.server.fault("drop", "queues.get_next_task")
    stand_in.server.fault(Refusal(400, 12, "Validation error (no such field)"), "tasks.enqueue")
    stand_in.start(agent, QUICK)
    task = stand_in.wait(stand_in.submit("pass"))
    assert task["status"] == "failed"
    assert "no such field" in task["status_message"]


def test_a_refused_log_does_not_hold_up_the_status(agent, stand_in):
    stand_in.server.fault(Refusal(400, 131, "Events not added"), "events.add_batch", times=1000)
    stand_in.start(agent)
    task = stand_in.wait(stand_in.submit("print('hello')"))
    assert task["status"] == "completed"
    assert "does not take the log" in task["status_message"]


def test_a_quiet_task_is_pinged_and_revived_after_the_watchdog(agent, stand_in, gates):
    stand_in.start(agent, "clearml.ping_interval = 0.1")
    task = stand_in.submit_gated(gates, "quiet")
    gates.wait_started("quiet")
    wait_for(lambda: stand_in.server.requests["tasks.ping"] > 1)
    stand_in.call("watchdog.run", task=task)
    wait_for(lambda: stand_in.status(task) == "in_progress")
    with stand_in.server.outage():
        stand_in.call("watchdog.run", task=task)
        gates.release("quiet", 2)
        agent.wait(task)
    wait_for(lambda: stand_in.status(task) == "failed")


def test_a_task_that_another_agent_took_over_in_an_outage_is_left_to_it(agent, stand_in, gates):
    stand_in.start(agent)
    task = stand_in.submit_gated(gates, "old")
    gates.wait_started("old")
    with stand_in.server.outage():
        runtime = {**stand_in.task(task)["runtime"], "_exec_agent_hostname": "elsewhere"}
        stand_in.call("tasks.edit", task=task, force=True, runtime=runtime)
    assert agent.wait(task)["reason"] == "aborted"
    wait_for(lambda: agent("rm", task, code=None).returncode == 0, "the attempt to be reported")
    assert stand_in.status(task) == "in_progress"


@pytest.mark.parametrize(("policy", "status", "runs"), [("fail", "failed", 1), ("requeue", "completed", 2)])
def test_a_reboot_is_reported_as_such(agent, stand_in, gates, policy, status, runs):
    stand_in.start(agent, f"on_interrupt = {policy}")
    task = stand_in.submit_gated(gates, "a")
    stand_in.wait_for_output(task, "begun")
    agent.kill_all()
    gates.release("a")
    agent("daemon", "--detached")
    document = stand_in.wait(task)
    assert (document["status"], stand_in.log(task).count("begun\n")) == (status, runs)
    assert document["status_reason"] == ("interrupted" if policy == "fail" else "success")


def test_an_agent_with_only_a_token_hands_tasks_a_fresh_one_and_masks_it(agent, stand_in):
    del stand_in.config["api"]["credentials"]
    agent.env["CLEARML_AUTH_TOKEN"] = first = stand_in.call("auth.login")["token"]
    stand_in.start(agent)
    task = stand_in.submit(f"import os\ntoken = os.environ['CLEARML_AUTH_TOKEN']\nprint(token, token == {first!r})")
    stand_in.wait(task)
    assert f"\n{'*' * len(first)} False\n" in stand_in.log(task)


def test_a_task_that_only_a_lost_database_knew_runs_afresh_and_keeps_its_files(agent, stand_in):
    stand_in.start(agent)
    task = stand_in.submit("import os; open('model.pt', 'w'); print('first' if 'AGAIN' not in os.environ else 'again')")
    stand_in.wait(task)
    wait_for(lambda: not agent.json("status")["unreported"])
    agent("daemon", "--stop")
    for file in agent.state.glob("internal/tasks.db*"):
        file.unlink()
    stand_in.call("tasks.reset", task=task, force=True)
    stand_in.enqueue(task)
    stand_in.start(agent, "environment.AGAIN = 1")
    stand_in.wait(task)
    assert agent.log(task) == "again\n"
    assert len(list(agent.state.glob("tasks/*/1/code/model.pt"))) == 2
