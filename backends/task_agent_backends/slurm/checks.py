"""The checks of the `slurm` backend. For `doctor`, they include a real job that looks for the agent's folders."""

import os
import shlex
from contextlib import ExitStack, suppress
from tempfile import NamedTemporaryFile

from task_agent.backend import BackendUnavailable, Check, Paths
from task_agent_backends.slurm import controller
from task_agent_backends.slurm.options import SlurmOptions

_WAIT_S = 60
_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "ceph", "cifs", "smb", "fhgfs", "beegfs", "panfs", "wekafs", "afs")


def check_controller() -> Check:
    try:
        controller.list_jobs("")
    except BackendUnavailable as error:
        return Check("Slurm", False, error.message, error.hint)
    return Check("Slurm", True, "the controller answers")


def check_database(paths: Paths) -> Check:
    kind = controller.call("stat", "--file-system", "--format=%T", str(paths.internal)).stdout.strip()
    if kind.startswith(_SHARED_FILE_SYSTEMS):
        fix = "set TASK_AGENT_STATE_DIR to a local folder, and make `tasks` in it a link to a shared one"
        return Check("database and sockets", False, f"{paths.state} is on {kind}, not on a local disk", fix)
    return Check("database and sockets", True, f"{paths.state} is on a local disk")


def check_nodes(options: SlurmOptions, paths: Paths) -> list[Check]:
    fixes = {
        paths.tasks: f"stop the daemon, move {paths.tasks} to the shared file system, and leave a link in its place",
        paths.cache: "set TASK_AGENT_CACHE_DIR to a folder on the shared file system, and restart the daemon",
    }
    name = f"task-agent-doctor-{os.urandom(4).hex()}"
    with ExitStack() as stack:
        files = [stack.enter_context(NamedTemporaryFile(dir=folder, prefix=".doctor-")).name for folder in fixes]
        # The answer comes back as the exit code, since no folder is known to be shared yet: 64, and a bit a folder.
        tests = (f"test -w {shlex.quote(file)} || code=$((code + {1 << bit}))" for bit, file in enumerate(files))
        script = "\n".join(("#!/bin/sh", "code=64", *tests, "exit $code\n"))
        own = ["--wait", f"--job-name={name}", "--time=1", "--chdir=/", "--output=/dev/null"]
        try:
            done = controller.call("sbatch", *options.sbatch_arguments(gpus=0), *own, input=script, timeout_s=_WAIT_S)
        except BackendUnavailable:
            with suppress(BackendUnavailable):
                controller.cancel(name)
            return [Check("a trial job", False, f"it did not run within {_WAIT_S} s", "try again when a node is free")]
    if done.returncode >> len(files) != 64 >> len(files):
        return [Check("a trial job", False, controller.error_text(done), "correct the queue's slurm section")]
    return [
        Check("shared file system", False, f"a compute node does not see {folder}", fix)
        if done.returncode & 1 << bit
        else Check("shared file system", True, f"a compute node sees {folder}")
        for bit, (folder, fix) in enumerate(fixes.items())
    ]
