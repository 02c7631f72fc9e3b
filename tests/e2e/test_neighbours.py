"""What one task does, or a limit that the machine sets, harms no other task."""

import os
import tempfile
from pathlib import Path

import pytest

from task_agent.node.disk.files import walk
from tests.rigs.engines import AS_USER, UID
from tests.support.agent import Agent
from tests.support.installing import command_for
from tests.support.rigs import needs
from tests.support.waiting import wait_for


@pytest.fixture
def ordinary(tmp_path):
    """An agent that is not root, and so is bound by file modes."""
    if os.geteuid():
        with Agent(tmp_path) as agent:
            yield agent
        return
    needs("setpriv")
    with tempfile.TemporaryDirectory() as root, Agent(Path(root, "agent"), AS_USER) as agent:
        os.chmod(root, 0o755)
        agent.command = command_for(AS_USER, Path(root, "venv"))
        for path in (agent.root, *walk(agent.root)):
            os.chown(path, UID, UID)
        yield agent


def test_a_task_that_closes_its_folders_can_be_aborted_retried_and_removed(ordinary):
    agent = ordinary
    agent.queue("default", 'slots = 2\nhooks.after = "true"')
    closes = "mkdir a; echo 1 >a/model.pt; chmod 000 a $TASK_AGENT_OUTPUT_DIR ../.. .. .; echo closed; sleep 600"
    task = agent.submit("--", "sh", "-c", closes)
    agent.wait_for_output(task, "closed")
    assert agent("run", "python", "-c", "print(2)").stdout == "2\n"
    for attempt in (1, 2):
        wait_for(lambda attempt=attempt: agent.log(task).count("closed") == attempt)
        agent("abort", task)
        ended = agent.wait(task)
        assert (ended["reason"], [Path(path).read_text() for path in ended["outputs"]]) == ("aborted", ["1\n"])
        agent(*(["retry", task] if attempt == 1 else ["rm", task]))
    wait_for(lambda: not any(agent.state.glob("tasks/.trash/*")), "the trash to be emptied")
    assert not (agent.state / "tasks" / task).exists()


def test_a_tasks_own_progress_file_means_nothing_to_a_new_worker(agent, gates):
    script = (
        f"""echo '{{"epoch": 3}}' >../progress.json; echo begun; until [ -e {gates.folder}/go ]; do sleep 0.02; done"""
    )
    task = agent.submit("--", "sh", "-c", script)
    agent.wait_for_output(task, "begun")
    os.kill(agent.json("status")["workers"][0]["pid"], 9)
    gates.release("go")
    ended = agent.wait(task)
    assert (ended["state"], agent.log(task)) == ("completed", "begun\n")
    assert [Path(path).read_text() for path in ended["outputs"]] == ['{"epoch": 3}\n']


def test_more_slots_than_open_files_blame_no_task(agent):
    agent.queue("default", "slots = 60")
    agent.prefix = ["prlimit", "--nofile=64:64"]
    gate = agent.root / "gate"
    sweep = ["--sweep", f"n={','.join(map(str, range(30)))}"]
    tasks = agent.submit(*sweep, "--", "sh", "-c", f"until [ -e {gate} ]; do sleep 0.1; done; echo {{n}}").split()
    wait_for(lambda: any("ulimit -n" in task["waiting"] for task in agent.json("ls")), "a task to say why it waits")
    gate.touch()
    agent("wait", *tasks)


def test_what_a_command_leaves_running_is_named_when_it_is_killed(agent):
    agent.write("train.py", "import time\nopen('begun', 'w')\ntime.sleep(600)")
    agent.write("job.sh", "nohup python train.py --token $HF_TOKEN &\nuntil [ -e begun ]; do sleep 0.02; done")
    said = agent("run", "--env", "HF_TOKEN=CANARY123456", "job.sh").stderr
    for text in (said, agent("show", 1).stdout):
        assert "left running `python train.py --token ********`, which the agent killed" in text


@pytest.mark.parametrize("name", ["new\nline", "a/.git/b"])
def test_an_odd_state_path_hides_no_output(tmp_path, name):
    with Agent(tmp_path) as agent:
        agent.state = tmp_path / name
        agent.env["TASK_AGENT_STATE_DIR"] = str(agent.state)
        agent("run", "--", "sh", "-c", "echo 1 >model.pt")
        assert agent.show(1)["outputs"] == [str(agent.state / "tasks/1/1/code/model.pt")]
