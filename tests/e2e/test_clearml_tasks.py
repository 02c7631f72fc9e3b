"""ClearML queues as their users see them. These run against a real server too."""

import json
import re
import socket
import subprocess
from datetime import datetime

import pytest

from task_agent.clearml.config.schedule import DAYS
from task_agent.clearml.source.api import Rejected
from tests.support.agent import Agent
from tests.support.gates import Gates
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

HOST = socket.gethostname()


def ended_here(agent, task):
    wait_for(lambda: agent("show", task, code=None).returncode == 0, f"task {task} to be claimed")
    return agent.wait(task)


def problem(agent, name="remote"):
    return next(queue["problem"] for queue in agent.json("status")["queues"] if queue["name"] == name)


def commit(agent, **files):
    for name, text in files.items():
        agent.write(name, text)
    git = ["git", "-C", agent.project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Work"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_a_task_gets_its_variables_and_reports_its_log_and_status(agent, clearml):
    agent.env |= {"CLEARML_PROC_MASTER_ID": "1:other", "CLEARML_AGENT_GIT_PASS": "git-password", "PYTHONPATH": "/lib0"}
    clearml.start(agent)
    good = clearml.submit(
        "import json, os, sys\n"
        "print(json.dumps(dict(os.environ)))\n"
        "print(open(os.environ['CLEARML_CONFIG_FILE']).read())\n"
        "sys.stdout.buffer.write(b'\\r1%\\r2%\\r3%\\ncaf\\xc3\\xa9 \\xff\\nno newline')\n"
    )
    bad = clearml.submit("raise SystemExit(3)")
    task, log = clearml.wait(good), clearml.log(good)
    assert (task["status"], task["status_reason"]) == ("completed", "success")
    assert task["runtime"]["_exec_agent_hostname"] == HOST
    variables = json.loads(next(line for line in log.splitlines() if line.startswith('{"')))
    assert variables["CLEARML_TASK_ID"] == variables["TRAINS_TASK_ID"] == good
    assert variables["CLEARML_WORKER_ID"] == f"{HOST}:cpu"
    assert not {"CLEARML_PROC_MASTER_ID", "CLEARML_AGENT_GIT_PASS"} & variables.keys()
    assert variables["PYTHONPATH"].endswith("/code:/lib0")
    assert "\n3%\ncafé \ufffd\nno newline" in log
    assert '"secret_key": "****' in log
    assert clearml.config["api"]["credentials"]["secret_key"] not in log
    assert "git_pass" not in log

    task = clearml.wait(bad)
    assert (task["status"], task["status_reason"]) == ("failed", "exit-code")
    assert "3" in task["status_message"].partition("(on")[0]
    assert (agent.show(bad)["state"], agent.show(bad)["exit_code"]) == ("failed", 3)


def test_repositories_and_what_is_written_back(agent, clearml):
    build_wheel(agent.wheels, "toy", "2.0", requires=["helper"])
    build_wheel(agent.wheels, "helper")
    files = {"src/train.py": "import toy, value\nprint('got', toy.VERSION, value.V)\n", "src/value.py": "V = 1\n"}
    files |= {"pkg/job.py": "import sys\nprint('got', sys.argv[1:])\n", "run.sh": 'echo got "$1" "${BASH:+bash}"\n'}
    first = commit(agent, **files)
    subprocess.run(["git", "-C", agent.project, "tag", "v1"], check=True)
    last = commit(agent, **{"src/value.py": "V = 2\n"})
    clearml.start(agent, 'environment.RATE = "0.1"')

    def run(**script):
        train = {"entry_point": "train.py", "working_dir": "src", "requirements": {"pip": "toy >= 1"}}
        task = clearml.wait(clearml.submit(script={"repository": str(agent.project), **train, **script}))
        log = clearml.log(task["id"])
        assert task["status"] == "completed", log
        return task["script"], next(line for line in log.splitlines() if line.startswith("got "))

    script, line = run(branch="main")
    assert (line, script["version_num"]) == ("got 2.0 2", last)
    assert script["requirements"]["pip"] == ["helper==1.0", "toy==2.0"]
    assert script["requirements"]["org_pip"] == "toy >= 1"
    again, line = run(tag="v1", requirements=script["requirements"])
    assert (line, again["version_num"], again["requirements"]) == ("got 2.0 1", first, script["requirements"])
    patch = (
        "diff --git a/src/value.py b/src/value.py\n--- a/src/value.py\n+++ b/src/value.py\n@@ -1 +1 @@\n-V = 1\n+V = 3"
    )
    assert run(version_num=first, branch="main", diff=patch)[1] == "got 2.0 3"
    assert run(entry_point='-m pkg.job --name "x y" $RATE', working_dir=".")[1] == "got ['--name', 'x y', '0.1']"
    assert run(entry_point="run.sh '$(id)'", working_dir=".", binary="/bin/bash")[1] == "got $(id) bash"


def test_what_cannot_run_fails_alone_and_the_queue_moves_on(agent, clearml):
    for junk in ("1" * 32, "../not an id"):
        clearml.call("queues.add_task", queue=clearml.queue, task=junk)
    elsewhere = clearml.submit("print('twice')")
    clearml.call("tasks.started", task=elsewhere)  # which leaves its entry in the queue
    broken = {
        "points outside": {"repository": "https://git.test/a.git", "working_dir": "../.."},
        "malformed": {"requirements": {"pip": {"a": 1}}},
        "auxiliary_git_diff": {"diff": "# WARNING! git diff too large to store"},
        "nowhere": {"repository": "/nowhere"},
    }
    tasks = {why: clearml.submit("pass", script) for why, script in broken.items()}
    good = clearml.submit("pass", name="\x1b[2J-rf")
    clearml.start(agent)
    assert clearml.wait(good)["status"] == "completed"
    for why, task in tasks.items():
        document = clearml.wait(task)
        assert (document["status"], document["status_reason"]) == ("failed", "setup-failed")
        assert why in document["status_message"]
        assert why in clearml.log(task)
    assert (clearml.status(elsewhere), clearml.log(elsewhere)) == ("in_progress", "")


def test_every_kind_of_abort_ends_the_task(agent, clearml, gates):
    clearml.start(agent, "slots = 7")
    aborted = ("stop", "reset", "dequeue", "delete", "archive", "here")
    tasks = {way: clearml.submit_gated(gates, way) for way in (*aborted, "none")}
    gates.wait_started(*tasks)
    wait_for(lambda: {w.get("task", {}).get("id") for w in clearml.workers().values()} == set(tasks.values()))
    assert set(clearml.workers()) == {f"{HOST}:cpu", *(f"{HOST}:cpu:slot{number}" for number in range(2, 8))}
    clearml.call("tasks.completed", task=tasks["none"])  # as the script itself may do
    agent("abort", tasks["here"])
    for way in ("stop", "reset", "dequeue", "delete"):
        clearml.call(f"tasks.{way}", task=tasks[way], force=True)
    clearml.call("tasks.archive", tasks=[tasks["archive"]])
    for way in aborted:
        assert agent.wait(tasks[way])["reason"] == "aborted"
    for way in ("stop", "here"):
        assert (task := clearml.wait(tasks[way]))["status"] == "stopped"
        assert task["status_reason"] == "aborted"
    gates.release("none")
    assert agent.wait(tasks["none"])["state"] == "completed"
    wait_for(lambda: [(id, worker.get("task")) for id, worker in clearml.workers().items()] == [(f"{HOST}:cpu", None)])
    assert clearml.status(tasks["reset"]) == clearml.status(tasks["dequeue"]) == "created"
    assert clearml.status(tasks["archive"]) == "stopped"

    gates.release("reset")
    assert clearml.wait(clearml.enqueue(tasks["reset"]))["status"] == "completed"
    assert agent.show(tasks["reset"])["attempts"] == 2


def test_the_files_of_deleted_tasks_are_shown_and_freed_on_request(agent, clearml):
    clearml.start(agent)
    deleted, kept = (clearml.submit("open('model.pt', 'wb').write(b'x' * (3 << 20))") for _ in range(2))
    assert agent("rm", "--deleted").stdout == ""
    assert clearml.wait(deleted)["status"] == clearml.wait(kept)["status"] == "completed"
    wait_for(lambda: not agent.json("status")["unreported"])
    clearml.call("tasks.delete", task=deleted, force=True)
    for command in ("doctor", "status"):
        assert re.search(r"1 task .* take 3\.\d MiB .*rm --deleted", agent(command, code=None).stdout)
    assert len(list(agent.state.rglob("model.pt"))) == 2

    assert agent("rm", "--deleted").stdout == f"{deleted}\n"
    assert agent.json("status")["deleted"] == {"count": 0, "bytes": 0}
    assert [task["id"] for task in agent.json("ls", "--all")] == [kept]
    wait_for(lambda: [path.parts[-4] for path in agent.state.rglob("model.pt")] == [kept])


def test_a_missing_python_is_explained_or_its_substitute_shown(agent, clearml):
    script = {"binary": "python3.99"}
    clearml.start(agent, "packages.python_downloads = false")
    failed = clearml.wait(clearml.submit("pass", script))
    for text in (failed["status_message"], clearml.log(failed["id"])):
        assert "the task's Binary field" in text
        assert "--python" not in text
    clearml.serve(agent, "packages { python_downloads = false, python_mismatch = fallback }")
    agent("reload")
    task = clearml.wait(clearml.submit("pass", script, tags=["mine"]))
    assert (task["status"], task["tags"]) == ("completed", ["mine", "substituted"])
    assert "in place of 3.99" in task["status_message"]


def test_a_stop_during_setup_is_final(agent, clearml, gates):
    clearml.start(agent, 'hooks.before = "echo preparing; sleep 1000"')
    task = clearml.submit_gated(gates, "never")
    clearml.wait_for_output(task, "preparing")
    clearml.call("tasks.stop", task=task)
    assert clearml.wait(task)["status"] == agent.wait(task)["state"] == "stopped"
    assert gates.order() == []


def test_a_handler_for_sigterm_gets_its_grace_and_the_task_is_stopped(agent, clearml):
    clearml.start(agent)
    source = "import signal, sys, time\nsignal.signal(15, lambda *_: (time.sleep(0.3), print('saved'), sys.exit(0)))\n"
    task = clearml.submit(source + "print('ready')\ntime.sleep(1000)")
    clearml.wait_for_output(task, "ready")
    clearml.call("tasks.stop", task=task)
    assert agent.wait(task)["state"] == clearml.wait(task)["status"] == "stopped"
    wait_for(lambda: "saved" in clearml.log(task))


def test_a_restarted_daemon_goes_on_with_the_log_where_the_server_has_it(agent, clearml, gates):
    clearml.start(agent)
    task = clearml.submit_gated(gates, "a")
    clearml.wait_for_output(task, "begun")
    agent("daemon", "--stop")
    gates.release("a")
    agent("daemon", "--detached")
    assert clearml.wait(task)["status"] == "completed"
    assert clearml.log(task).count("begun\n") == clearml.log(task).count("ended\n") == 1


def test_a_script_that_ends_as_interrupted_is_stopped_and_not_retried(agent, clearml):
    clearml.start(agent, "retries = 1")
    for source in ("raise KeyboardInterrupt", "raise SystemExit(-2)"):
        task = clearml.submit(source)
        assert clearml.wait(task)["status"] == "stopped"
        wait_for(lambda: agent.show(task)["state"] == "stopped")  # noqa: B023
        assert agent.show(task)["attempts"] == 1


def test_retries_go_through_the_servers_queue(agent, clearml):
    clearml.start(agent, "retries = 1")
    task = clearml.submit("import os\nprint('run', os.environ['TASK_AGENT_ATTEMPT'])\nraise SystemExit(1)")
    assert clearml.wait(task)["status"] == "failed"
    assert [line for line in clearml.log(task).splitlines() if line.startswith("run ")] == ["run 1", "run 2"]


def test_gpus_are_shared_with_local_queues_and_a_task_waits_on_the_server(agent, clearml, gates):
    agent.configure(gpus=["0", "1"])
    agent.queue("default", 'gpu_groups = ["0,1"]')
    clearml.start(agent, 'gpu_groups = ["0", "1"], clearml.worker_name = box, clearml.worker_tags = [fast]')
    gates.submit("local")
    gates.wait_started("local")
    tasks = [clearml.submit_gated(gates, name) for name in "abc"]
    wait_for(lambda: [queue["queued"] for queue in agent.json("status")["queues"]] == [0, 3])
    assert clearml.entries() == tasks
    gates.release("local")
    gates.wait_started("a", "b")
    assert sorted(gpus for _, gpus in gates.started()) == ["0", "0,1", "1"]
    assert clearml.entries() == tasks[2:]

    wait_for(lambda: {w.get("task", {}).get("id") for w in clearml.workers().values()} == set(tasks[:2]))
    assert {id: w["tags"] for id, w in clearml.workers().items()} == {"box:gpu0": ["fast"], "box:gpu1": ["fast"]}

    def reported():
        try:
            categories = clearml.call("workers.get_metric_keys", worker_ids=["box:gpu0"])["categories"]
        except Rejected:  # a real server, until it has indexed the first
            return set()
        return {key for category in categories for key in category["metric_keys"]}

    wait_for(lambda: reported() >= {"cpu_usage", "memory_used", "memory_free", "disk_free_home", "network_rx"})
    clearml.call("tasks.dequeue", task=tasks[2])
    gates.release("a"), gates.release("b")
    assert [clearml.wait(task)["status"] for task in tasks[:2]] == ["completed"] * 2
    agent("daemon", "--stop")
    wait_for(lambda: not clearml.workers())


def test_the_schedule_and_the_queues_tags_decide_when_tasks_are_taken(agent, clearml):
    task = clearml.submit("pass")
    clearml.start(agent, f'clearml.uptime = ["0-24 {DAYS[datetime.now().weekday() - 2]}"]')
    wait_for(lambda: "clearml.uptime" in problem(agent))
    clearml.call("queues.update", queue=clearml.queue, tags=["force_workers:off"])
    wait_for(lambda: "force_workers:off" in problem(agent))
    assert clearml.entries() == [task]
    clearml.call("queues.update", queue=clearml.queue, tags=["force_workers:on"])
    assert clearml.wait(task)["status"] == "completed"


def test_a_pinned_task_runs_once_whatever_its_status(agent, clearml, gates):
    task, draft = clearml.submit_gated(gates, "pinned"), clearml.create("pass")
    clearml.serve(agent, f'clearml {{ task = "{draft}", require_queue = true }}', name="strict")
    clearml.start(agent, f'clearml.task = "{task}"')
    gates.release("pinned", 4)
    assert clearml.wait(task)["status"] == "failed"
    assert clearml.entries() == []
    assert ended_here(agent, draft)["reason"] == "setup-failed"
    agent("daemon", "--stop")
    agent("daemon", "--detached")
    agent("run", "--queue", "default", "--", "true", code=None)
    assert (agent.show(task)["attempts"], agent.show(draft)["attempts"]) == (1, 1)
    assert (clearml.status(draft), clearml.log(draft)) == ("created", "")


@pytest.fixture
def rival(tmp_path):
    with Agent(tmp_path / "rival") as agent:
        yield agent


def test_competing_agents_run_each_task_once(agent, rival, clearml):
    gates = Gates(agent)
    clearml.serve(agent, "slots = 2, clearml.worker_name = one", name="second")
    clearml.start(agent, "slots = 2, clearml.worker_name = one")
    clearml.start(rival, "slots = 2, clearml.worker_name = two")
    names = [f"t{number}" for number in range(20)]
    tasks = [clearml.submit_gated(gates, name) for name in names]
    wait_for(lambda: len(gates.order()) == 4, "both agents to be full")
    for name in names:
        gates.release(name)
    assert {clearml.wait(task)["status"] for task in tasks} == {"completed"}
    assert sorted(gates.order()) == sorted(names)
