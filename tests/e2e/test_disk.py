"""A real file system that runs out of space, and the limits on what a task may cost."""

import os
import shutil
import subprocess

import psutil
import pytest
from msgspec import msgpack

from task_agent.client import Client
from task_agent.client.options import TaskOptions
from task_agent.model.errors import TaskAgentError
from task_agent.node.paths import Paths
from task_agent.protocol.transport import IpcTransport
from tests.support.agent import Agent
from tests.support.rigs import needs
from tests.support.waiting import wait_for


@pytest.fixture
def cramped(tmp_path):
    """An agent whose state folder is a small tmpfs, in a mount namespace of its own. `disk` reaches it from here."""
    needs("unshare", "nsenter", root=True)
    with Agent(tmp_path) as agent:
        agent.state.mkdir()
        script = 'mount -t tmpfs -o size=128m,nr_inodes=4000 tmpfs "$0"; echo up; exec cat'
        with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script, agent.state], stdin=-1, stdout=-1) as holder:
            assert holder.stdout.readline() == b"up\n"
            agent.prefix = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", f"--wdns={agent.project}"]
            agent.disk = type(tmp_path)(f"/proc/{holder.pid}/root{agent.state}")
            agent.configure('disk { min_free = "32MB", min_free_inodes = 500 }')
            yield agent
            agent.kill_all()


def fill(path):
    subprocess.run(["dd", "if=/dev/zero", f"of={path}", "bs=64k"], capture_output=True, check=False)


def test_a_task_that_fills_the_disk_can_be_aborted_and_removed_and_work_resumes(cramped):
    hog = cramped.submit("--", "sh", "-c", "cat /dev/zero >big 2>/dev/null; sleep 600")
    wait_for(lambda: os.statvfs(cramped.disk).f_bavail == 0, "the disk to fill")
    refused = cramped("submit", "true", code=1)
    assert "Traceback" not in refused.stderr
    cramped("abort", hog, code=None)
    assert cramped.wait(hog)["reason"] == "aborted"
    assert "task-agent rm" in cramped.json("status")["problems"][0]
    fill(cramped.disk / "tasks" / hog / "more")
    cramped("rm", hog)
    assert cramped("run", "echo", "resumed").stdout == "resumed\n"


def test_a_result_outlasts_a_full_disk_and_a_dispatcher_that_dies_on_it(cramped):
    gate = cramped.root / "gate"
    running = cramped.submit("--", "sh", "-c", f"echo begun; until [ -e {gate} ]; do sleep 0.02; done; exit 4")
    queued = cramped.submit("true")
    cramped.wait_for_output(running, "begun")
    fill(cramped.disk / "filler")
    os.kill(cramped.json("status")["dispatcher"]["pid"], 9)
    gate.touch()
    wait_for(lambda: not cramped.processes("sleep 0.02"))
    (cramped.disk / "filler").unlink()
    assert (cramped.wait(running)["exit_code"], cramped.log(running)) == (4, "begun\n")
    cramped("wait", queued)


def test_the_last_output_waits_for_room_however_long_that_takes(cramped):
    gate = cramped.root / "gate"
    task = cramped.submit("--", "sh", "-c", f"echo 0; until [ -e {gate} ]; do sleep 0.02; done; seq 9000")
    cramped.wait_for_output(task, "0")
    scratch = cramped.disk / f"tasks/.agent/attempts/{task}/1/backend"
    (scratch / "spare").write_bytes(b"")  # as if another writer had taken that room first
    fill(cramped.disk / "filler")
    gate.touch()
    wait_for(lambda: "disk-full" in (scratch / "record").read_text(), "the shim to wait")
    (cramped.disk / "filler").unlink()
    assert cramped.wait(task)["state"] == "completed"
    assert cramped.log(task).split() == [str(number) for number in range(9001)]


def test_a_task_that_has_filled_the_disk_still_ends_with_its_whole_log(cramped):
    task = cramped.submit("--", "sh", "-c", "cat /dev/zero >big 2>/dev/null; seq 9000; exit 3")
    wait_for((cramped.disk / f"tasks/.agent/attempts/{task}/1/closing.log").exists, "the attempt to end")
    (cramped.disk / f"tasks/{task}/1/code/big").unlink()
    assert cramped.wait(task)["exit_code"] == 3
    assert cramped.log(task).split() == [str(number) for number in range(1, 9001)]


class FillingTransport(IpcTransport):
    """Leaves only 2 MiB of the disk free before it sends the request `fill_at`: its type, and which of that type."""

    def __init__(self, paths, fill_at):
        super().__init__(paths)
        self.disk, self.fill_at, self.sent = paths.state, fill_at, []

    def send(self, frames):
        kind = msgpack.decode(frames[2])["type"]
        self.sent.append(kind)
        if (kind, self.sent.count(kind)) == self.fill_at:
            fill(self.disk / "filler")
            os.truncate(self.disk / "filler", (self.disk / "filler").stat().st_size - (2 << 20))
        super().send(frames)


@pytest.mark.parametrize("fill_at", [("UploadChunk", 2), ("Submit", 3)], ids=["between chunks", "before storing"])
def test_a_disk_that_fills_during_an_upload_fails_that_submit_alone_and_keeps_none_of_it(cramped, fill_at):
    cramped("daemon", "--detached")
    cramped("drain")
    paths = Paths(cramped.config, cramped.disk, cramped.root / "the submitter's cache")
    transport, options = FillingTransport(paths, fill_at), TaskOptions(["wc", "-c", "data"])
    with Client(paths, variables=cramped.env, transport=transport) as client:
        cramped.write("data", "small")
        [earlier] = client.submit(options, cramped.project)
        used = shutil.disk_usage(cramped.disk).used
        cramped.write("data", os.urandom(12_000_000))
        with pytest.raises(TaskAgentError, match=r"the snapshot cannot be stored: .*\nhint: .*free space"):
            client.submit(options, cramped.project)
        (cramped.disk / "filler").unlink()
        assert shutil.disk_usage(cramped.disk).used - used < 1 << 20
        assert [task.id for task in client.tasks()] == [earlier]
        [later] = client.submit(options, cramped.project)
    cramped("resume")
    cramped("wait", earlier, later)
    assert (cramped.log(earlier), cramped.log(later)) == ("5 data\n", "12000000 data\n")


def test_when_inodes_run_low_caches_go_first_and_then_tasks_wait(cramped):
    cramped("run", "true")
    cached, crowd = cramped.disk / "cache/mirrors/old", cramped.disk / "crowd"
    cached.mkdir(parents=True)
    cached.with_suffix(".lock").touch()
    (cached / "pack").write_bytes(b"x" * 100_000)
    crowd.mkdir()
    for number in range(os.statvfs(cramped.disk).f_favail - 250):
        (crowd / str(number)).touch()
    task = cramped.submit("true")
    assert "nearly full" in cramped.show(task)["waiting"]
    wait_for(lambda: not cached.exists(), "the cache to be evicted")
    subprocess.run(["rm", "-r", crowd], check=True)
    cramped("wait", task)


def test_a_task_over_its_log_limit_keeps_running_and_the_agent_stays_small(agent):
    agent.queue("default", 'max_log_size = "1MB"')
    gate = agent.root / "gate"
    script = f"echo head; head -c 500M /dev/zero | tr '\\0' x; until [ -e {gate} ]; do sleep 0.02; done; echo tail"
    client = agent.popen("run", "--", "sh", "-c", script, stdout=subprocess.DEVNULL)
    log = agent.state / "tasks/.agent/attempts/1/1/task.log"
    wait_for(lambda: log.exists() and log.stat().st_size > 500 << 20 and log.stat().st_blocks * 512 < 2 << 20)
    gate.touch()
    assert client.wait() == 0
    kept = agent.log(1)
    assert (kept[:6], kept[-6:], "left out" in kept, len(kept) < 2 << 20) == ("head\nx", "xtail\n", True, True)
    assert psutil.Process(agent.json("status")["dispatcher"]["pid"]).memory_info().rss < 150 << 20


def test_a_sweep_over_the_limit_is_refused_whole(agent):
    values = ",".join(map(str, range(1000)))
    refused = agent("submit", "--sweep", f"a={values}", "--sweep", f"b={values}", "echo", "{a}{b}", code=1)
    assert "the limit is 100,000" in refused.stderr
    assert agent.json("ls") == []
