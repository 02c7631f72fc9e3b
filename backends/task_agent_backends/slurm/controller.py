"""Calling Slurm's commands: sbatch, squeue and scancel."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from task_agent.backend import BackendUnavailable, PrepareFailed, inherited_environment, secrets_in

_TIMEOUT_S = 120
# Variables that would filter or redirect the commands' output, or that describe the agent's own machine or job.
_NOT_PASSED_ON = re.compile(
    r"SQUEUE_|SCANCEL_|SBATCH_(WAIT|ARRAY_INX|ERROR)$|SLURM_(?!CONF|CLUSTERS|JWT)|TASK_AGENT_|"
    r"(CUDA|NVIDIA)_VISIBLE_DEVICES"
)
_TRANSIENT_ERROR = re.compile(
    r"unable to contact|timed out|temporarily|try again|connection|zero bytes|standby mode|authentication",
    re.IGNORECASE,
)
_SUBMIT_LIMIT = re.compile("MaxSubmitJob|GrpSubmitJob")


class SubmitLimitReached(BackendUnavailable):
    """Slurm takes no more jobs. Unlike after other transient errors, it is certain that no job was made."""


class ListedJob(NamedTuple):
    id: str
    state: str
    nodes: str
    reason: str


def split_environment(inherited: Mapping[str, str] | None = None) -> tuple[dict[str, str], dict[str, str]]:
    """Split the daemon's variables into those that Slurm may store with a job and the secret ones."""
    variables = {
        name: value for name, value in inherited_environment(inherited).items() if not _NOT_PASSED_ON.match(name)
    }
    secret = {name: value for name, value in variables.items() if any(secrets_in(value, name)) and name != "SLURM_JWT"}
    return {name: value for name, value in variables.items() if name not in secret}, secret


def call(*argv: str, timeout_s: float = _TIMEOUT_S, **options: Any) -> subprocess.CompletedProcess[str]:
    options = {"stdin": None if "input" in options else subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
    options.setdefault("env", split_environment()[0])
    try:
        return subprocess.run(argv, stderr=subprocess.PIPE, errors="replace", cwd="/", timeout=timeout_s, **options)
    except FileNotFoundError:
        hint = "start the agent on a login node, with Slurm's commands on its PATH"
        raise BackendUnavailable(f"{argv[0]} is not installed", hint) from None
    except subprocess.TimeoutExpired:
        raise BackendUnavailable(f"{argv[0]} did not answer within {timeout_s:g} s") from None


def submit(arguments: Sequence[str], inherited: Mapping[str, str] | None, **options: Any) -> None:
    done = call("sbatch", "--parsable", *arguments, env=split_environment(inherited)[0], **options)
    if done.returncode and _SUBMIT_LIMIT.search(done.stderr):
        raise SubmitLimitReached(f"Slurm takes no more jobs just now: {error_text(done)}")
    if done.returncode < 0 or (done.returncode and _TRANSIENT_ERROR.search(done.stderr)):
        raise BackendUnavailable(f"Slurm takes no job just now: {error_text(done)}")
    if done.returncode:
        raise PrepareFailed(f"Slurm refused the job: {error_text(done)}", "check the queue's slurm section, and --gpus")


def list_jobs(prefix: str) -> dict[str, ListedJob]:
    """Return this user's jobs whose names have this prefix, by name. Slurm forgets a job some minutes after its end."""
    done = call("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%j|%i|%T|%N|%r")
    if done.returncode:
        raise BackendUnavailable(f"Slurm does not answer: {error_text(done)}", "try `scontrol ping`")
    rows = (row.split("|", 4) for row in done.stdout.splitlines() if row.startswith(prefix))
    return {row[0]: ListedJob(*row[1:]) for row in rows if len(row) == 5}


def cancel(name: str, job_id: str = "", *flags: str) -> None:
    """Run scancel. A job that has ended is no error. The id, if it is known, spares the controller a search."""
    done = call("scancel", "--quiet", *flags, *([job_id] if job_id else [f"--user={os.getuid()}", f"--name={name}"]))
    if done.returncode and _TRANSIENT_ERROR.search(done.stderr):
        raise BackendUnavailable(f"Slurm does not answer: {error_text(done)}")


def error_text(done: subprocess.CompletedProcess[str]) -> str:
    lines = (re.sub(r"^\w+: (error|fatal): ", "", text) for text in done.stderr.strip().splitlines())
    return "; ".join(lines) or f"{done.args[0]} exited with code {done.returncode}"
