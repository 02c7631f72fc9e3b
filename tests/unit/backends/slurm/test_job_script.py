"""The batch script, which needs no Slurm to run a command."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from task_agent.backend import Cause, ExitRecord, install_log_copier
from task_agent_backends.slurm.backend import JOB_SCRIPT
from tests.support.waiting import wait_for


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(commands):
        (tmp_path / "job.ticket").touch()
        (tmp_path / "launch.sh").write_text(f"echo $$ >group\n{commands}")
        install_log_copier(tmp_path)
        arguments = [tmp_path, "job", f"MARK={tmp_path}", tmp_path / "log", sys.executable]
        jobs.append(subprocess.Popen(["bash", JOB_SCRIPT, *arguments], start_new_session=True))
        wait_for((tmp_path / "ready").exists)
        return jobs[0]

    yield start
    with suppress(ProcessLookupError):
        os.killpg(int((tmp_path / "group").read_text()), signal.SIGKILL)
    jobs[0].wait()


def send(job, number):
    """Waits until it sleeps again, since bash may drop one of two signals that arrive together."""
    job.send_signal(number)
    wait_for(lambda: ") S " in Path(f"/proc/{job.pid}/stat").read_text())


def test_a_sigterm_to_the_batch_script_alone_does_not_make_it_wait_for_leftovers(start, tmp_path):
    job = start("sleep 600 & touch ready; until [ -e go ]; do sleep 0.01; done")
    send(job, signal.SIGTERM)
    (tmp_path / "go").touch()
    assert job.wait(30) == 0


def test_when_slurm_ends_the_job_a_child_keeps_its_grace(start, tmp_path):
    job = start("(trap '' TERM; touch ready; while [ -e /proc/$$ ]; do sleep 0.01; done; sleep 3; echo saved) & wait")
    for number in (signal.SIGCONT, signal.SIGTERM):
        send(job, number)
        os.killpg(int((tmp_path / "group").read_text()), number)
    job.wait(30)
    assert (tmp_path / "log").read_text() == "saved\n"
    assert (tmp_path / "exit").read_text() == "exit 143 outside\n"


def test_a_kill_that_cuts_the_log_short_voids_the_commands_own_result(start, tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    job = start("echo last; touch ready")
    try:
        wait_for(lambda: not (tmp_path / "spare").stat().st_size)  # the command has ended, and its output still waits
        wait_for(lambda: not Path("/proc", (tmp_path / "group").read_text().strip()).exists())
        time.sleep(0.2)
        job.send_signal(signal.SIGPROF)
        job.wait(30)
    finally:
        os.killpg(job.pid, signal.SIGKILL)  # the copier
    assert ExitRecord.read(tmp_path / "exit").cause is Cause.AGENT
