"""The daemon's own processes and files go wrong. Commands say so, and it repairs what it can."""

import os
import signal
import socket
from contextlib import suppress

from tests.rigs.power import Power
from tests.rigs.wall_clock import WallClock
from tests.support.rigs import needs
from tests.support.waiting import wait_for

DYING_SOURCE = """
import os
from task_agent.dispatcher.sources.local import LocalSource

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


def test_a_running_task_keeps_its_gpu_when_the_daemon_dies_and_the_database_is_gone(agent, gates):
    agent.configure(gpus=["0"])
    first = gates.submit("first")
    gates.wait_started("first")
    agent("daemon", "--stop")
    for file in agent.state.glob("internal/tasks.db*"):
        file.unlink()
    second = gates.submit("second")
    wait_for(lambda: f"in use by task {first}" in agent.show(second)["waiting"], "the lease to be back")
    gates.release("first", 3)
    gates.release("second")
    assert (agent.wait(first)["exit_code"], agent.wait(second)["exit_code"]) == (3, 0)
    assert (gates.order(), agent.log(first)) == (["first", "second"], "begun\nended\n")


def test_a_task_that_closes_the_folders_above_it_stops_no_other(agent, gates):
    if os.geteuid() == 0:  # whom no mode would keep out
        needs("setpriv")
        agent.prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    agent.queue("default", "slots = 2")
    running = gates.submit("running")
    gates.wait_started("running")
    closer = agent.submit("--", "sh", "-c", 'mkdir closed; chmod 000 closed "$0/tasks/.agent" "$0/tasks"', agent.state)
    after = agent.submit("--after", closer, "touch", "model.pt")
    agent("wait", closer, after)
    gates.release("running")
    agent("wait", running)
    agent("rm", closer)
    wait_for(lambda: not os.listdir(agent.state / "tasks/.trash"), "its files to be deleted")


def test_a_disk_that_has_failed_is_named_by_status_and_doctor(agent):
    with Power(agent) as power:
        agent("run", "true")
        for disk in power.disks:
            disk.lose_power()
        assert "is read-only or has failed" in agent("status").stdout
        assert "is read-only or has failed" in agent("doctor", code=1).stdout
        assert "Traceback" not in agent("run", "true", code=1).stderr


def test_systemds_watchdog_is_still_fed_after_the_clock_was_set_back(agent):
    clock = WallClock(agent)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{(name := os.urandom(8).hex())}")
        agent.env.update(NOTIFY_SOCKET=f"@{name}", WATCHDOG_USEC="400000")
        agent("daemon", "--detached")
        clock.step(-7200)
        with suppress(BlockingIOError):
            systemd.settimeout(0)
            while systemd.recv(100):  # those from before the step
                pass
        systemd.settimeout(60)
        assert all(b"WATCHDOG=1" in systemd.recv(100) for _ in range(8))


def test_a_servers_running_task_is_reported_to_its_end_after_the_database_was_lost(agent, stand_in):
    stand_in.start(agent)
    gate = agent.root / "gate"
    task = stand_in.submit(f"import os, time\nprint('begun')\nwhile not os.path.exists('{gate}'): time.sleep(0.02)")
    wait_for(lambda: "begun\n" in stand_in.log(task), "the task to start")
    agent("daemon", "--stop")
    for file in agent.state.glob("internal/tasks.db*"):
        file.unlink()
    stand_in.start(agent)
    assert agent.show(task[:8])["state"] in ("preparing", "running")
    gate.touch()
    assert (stand_in.wait(task)["status"], agent.wait(task)["attempts"]) == ("completed", 1)
