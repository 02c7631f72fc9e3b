"""The daemon's own processes and files go wrong. Commands say so, and it mends what it can."""

import os
import signal

from tests.support.waiting import wait_for

DYING_SOURCE = """
import os
from task_agent.sources.local import LocalSource

class Odd(LocalSource):
    def configure(self, queues):
        if os.path.exists({fatal!r}):
            os._exit(1)
"""


def test_deleted_sockets_locks_and_pid_file_come_back_without_a_second_daemon(agent, gates):
    task = gates.submit("long")
    gates.wait_started("long")
    before = agent.json("status")
    names = ("run/control", "run/supervisor.pid", "internal/workers", "internal/circus", "internal/dispatcher.lock")
    for name in names:
        (agent.state / name).unlink()
    wait_for(lambda: all((agent.state / name).exists() for name in names[:4]), "the files to come back")
    assert "already running" in agent("daemon", code=1).stderr
    agent.queue("default")
    agent.queue("other", "cpu_worker = other")
    agent("reload")
    agent("run", "-q", "other", "true")
    gates.release("long")
    agent("wait", task)
    assert agent.json("status")["dispatcher"] == before["dispatcher"]


def test_a_stopped_worker_is_named_and_replaced_and_its_task_completes(agent, gates):
    task = gates.submit("long")
    gates.wait_started("long")
    os.kill(agent.json("status")["workers"][0]["pid"], signal.SIGSTOP)
    gates.release("long")
    with agent.popen("logs", "-f", task) as follower:
        next(line for line in follower.stderr if "the worker cpu does not answer" in line)
        assert "the worker cpu does not answer" in agent("doctor", code=1).stdout
        assert follower.wait() == 0
    assert (agent.show(task)["state"], gates.order()) == ("completed", ["long"])


def test_a_dispatcher_that_dies_in_a_loop_is_named_by_every_command(agent):
    (agent.root / "odd-1.dist-info").mkdir()
    (agent.root / "odd-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: odd\nVersion: 1\n")
    (agent.root / "odd-1.dist-info/entry_points.txt").write_text("[task_agent.sources]\nodd = odd:Odd\n")
    (agent.root / "odd.py").write_text(DYING_SOURCE.format(fatal=str(fatal := agent.root / "fatal")))
    agent.env["PYTHONPATH"] = str(agent.root)
    agent.queue("default", "source = odd")
    agent("daemon", "--detached")
    fatal.touch()
    os.kill(agent.json("status")["dispatcher"]["pid"], signal.SIGKILL)
    with agent.popen("run", "true") as run, agent.popen("status") as status, agent.popen("doctor") as doctor:
        next(line for line in run.stderr if "the dispatcher has died" in line)
        assert ("the dispatcher has died" in status.stderr.read(), status.wait()) == (True, 1)
        assert ("the dispatcher has died" in doctor.stdout.read(), doctor.wait()) == (True, 1)
        fatal.unlink()
        assert run.wait() == 0


def test_commands_read_a_damaged_database_while_the_daemon_is_stopped_and_change_nothing(agent):
    agent("run", "echo", "kept")
    agent("daemon", "--stop")
    with (database := agent.state / "internal/tasks.db").open("r+b") as file:
        file.write(bytes(100))
    before = database.read_bytes()
    assert ("needs repair" in agent("ls").stderr, agent.log(1)) == (True, "kept\n")
    assert ("needs repair" in agent("doctor", code=1).stdout, database.read_bytes()) == (True, before)
    assert "No task was lost" in agent("run", "true").stderr
    agent("doctor")


def test_rm_sees_a_use_through_a_link_of_the_users_own(agent):
    agent("run", "touch", "model.pt")
    (agent.root / "latest").symlink_to(agent.show(1)["workdir"])
    agent("run", "echo", f"--checkpoint={agent.root}/latest/model.pt")
    assert "used by task 2" in agent("rm", 1, code=1).stderr
    agent("rm", "--force", 1)
