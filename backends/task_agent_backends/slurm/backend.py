"""The `slurm` backend.

An attempt's records are in its scratch folder: `NAME.ticket`, which the job of that name renames to `NAME.taken`
before it runs the command; `NAME.id`, which sbatch writes itself; and the exit record `exit`.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from task_agent import envs
from task_agent.backend import (
    Backend,
    BackendContext,
    BackendUnavailable,
    Check,
    GpuNumbering,
    Handle,
    Job,
    Launch,
    LaunchSpec,
    Part,
    Pending,
    PrepareFailed,
    Status,
    install_log_copier,
    locked,
    write_atomically,
)
from task_agent_backends.slurm import checks, controller
from task_agent_backends.slurm.controller import ListedJob
from task_agent_backends.slurm.launch_script import launch_script
from task_agent_backends.slurm.options import SlurmOptions
from task_agent_backends.slurm.status import ENDED, FORGOTTEN, OUTPUT, JobFiles, status_of

JOB_SCRIPT = Path(__file__).with_name("job.sh")
STOP, KILL = signal.SIGVTALRM.value, signal.SIGPROF.value  # as job.sh takes them
_OVERDUE_SPEEDUP = 5  # how many times more often than `poll` Slurm is asked while an answer is overdue
_MARKER = "TASK_AGENT_ATTEMPT_DIR"  # the variable by which job.sh finds the command's descendants
_MAX_READ_INTERVAL_S = 2.0  # spares the shared file system


class PreparedJob(NamedTuple):
    launch: LaunchSpec
    script: str  # launch.sh
    python: str


@dataclass
class _TrackedJob:
    """What `inspect` remembers about an attempt's job. Times are monotonic."""

    since: float = field(default_factory=time.monotonic)
    files: JobFiles = field(default_factory=JobFiles)
    changed_at: float = field(default_factory=time.monotonic)
    read_at: float = 0.0
    signal: int | None = None  # the last that was sent


class SlurmBackend(Backend[SlurmOptions, PreparedJob]):
    Options = SlurmOptions
    places_tasks = True
    runs_on_host = False
    place_keys = ("partition",)
    poll_s = 0.2  # looks at files; `slurm.poll` paces the controller's queries

    def __init__(self, options: SlurmOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self._prefix = f"task-agent-{context.agent_id}-"
        self._tracked: dict[str, _TrackedJob] = {}
        self._jobs: dict[str, ListedJob] = {}
        self._listed_at = 0.0  # when the query that gave `_jobs` began
        self._asked_at = -math.inf
        self._querying = threading.Lock()
        self._query_error: str | None = None

    def probe(self, thorough: bool = False) -> list[Check]:
        found = [checks.check_controller()]
        if thorough and found[0].ok:
            found += [checks.check_database(self.context.paths), *checks.check_nodes(self.options, self.context.paths)]
        return found

    def prepare(self, job: Job) -> PreparedJob:
        environment = envs.prepare(job, gpus=job.gpu_count > 0)
        activation = environment.variables((job.inherited | job.environment).get("PATH", os.defpath))
        view = envs.private_view(job, environment.shared) if environment.shared else None
        # sbatch passes on the daemon's other variables. Slurm stores those, so the secret ones go into the script.
        _, secret = controller.split_environment(job.queue.inherited)
        launch = job.compose(
            Launch(job.spec.command.argv(environment.python), activation, view),
            base={name: value for name, value in secret.items() if name.isidentifier()},
            numbering=GpuNumbering.CLUSTER,
        )
        job.folder.scratch.mkdir(exist_ok=True)
        return PreparedJob(launch, launch_script(launch, environment, job.folder.scratch), environment.python)

    def start(self, job: Job, prepared: PreparedJob) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        scratch, log, launch = job.folder.scratch, job.folder.log(Part.TASK), prepared.launch
        name = f"{self._prefix}{job.attempt}-{os.urandom(2).hex()}"
        log.touch(0o600)
        write_atomically(scratch / "launch.sh", os.fsencode(prepared.script), durable=False)
        install_log_copier(scratch)
        asked = self.options.sbatch_arguments(launch.gpu_count)
        own = [f"--job-name={name}", "--no-requeue", "--chdir=/", f"--output={scratch / OUTPUT}".replace("%", "%%")]
        marker = f"{_MARKER}={launch.variables[_MARKER]}"
        script = map(str, (JOB_SCRIPT, scratch, name, marker, log, prepared.python, job.root, *launch.external_paths))
        # sbatch inherits the lock and writes the id, so it may outlive this process and its job is still found.
        with locked(scratch / f"{name}.id") as record:
            write_atomically(scratch / f"{name}.ticket", b"")
            try:
                controller.submit([*asked, *own, *script], job.queue.inherited, stdout=record)
            except PrepareFailed:
                self._withdraw(job.attempt, name)  # Slurm lists some jobs that it refused, and `find` would adopt them
                raise
            except controller.SubmitLimitReached:
                for kind in ("ticket", "id"):  # or each try would cost a query now, and an scancel at the end
                    (scratch / f"{name}.{kind}").unlink()
                raise
        return self._handle(job.attempt, name)

    def find(self, attempt: str) -> Handle | None:
        scratch = self.context.folder(attempt).scratch
        for name in self._names(attempt):
            with locked(scratch / f"{name}.id", shared=True):
                handle = self._handle(attempt, name)
            # With no id, sbatch was killed or got no answer. The job may exist all the same, or appear later.
            unanswered = not handle.state["id"] and not JobFiles.read(scratch, name).withdrawn
            if handle.state["id"] or (unanswered and (controller.list_jobs(name) or not self._withdraw(attempt, name))):
                return handle
        return None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        for handle in handles:
            self._tracked.setdefault(handle.attempt, _TrackedJob())
        # While a slow controller keeps one call waiting, later ones go by the files alone.
        if self._query_due() and self._querying.acquire(blocking=False):
            self._asked_at = time.monotonic()
            try:
                self._jobs = controller.list_jobs(self._prefix)
                self._listed_at, self._query_error = self._asked_at, None
            except BackendUnavailable as error:
                self._query_error = error.message  # jobs that end by themselves are still noticed
            finally:
                self._querying.release()
        return [self._inspect(handle) for handle in handles]

    def stop(self, handle: Handle, grace_s: float) -> None:
        tracked, name = self._tracked.get(handle.attempt) or _TrackedJob(), handle.state["name"]
        number = STOP if grace_s else KILL
        if tracked.signal != number or time.monotonic() - tracked.changed_at > self.options.poll_s:
            if not self._withdraw(handle.attempt, name):
                controller.cancel(name, handle.state["id"], "--batch", f"--signal={number}")
            tracked.signal, tracked.changed_at = number, time.monotonic()

    def destroy(self, attempt: str) -> None:
        self._tracked.pop(attempt, None)
        scratch = self.context.folder(attempt).scratch
        for name in self._names(attempt):
            ended = name in self._jobs and self._jobs[name].state in ENDED
            if not (ended or JobFiles.read(scratch, name).conclusive):
                self._withdraw(attempt, name)
                controller.cancel(name, self._handle(attempt, name).state["id"])
        envs.release(self.context.paths, self.context.folder(attempt), ran_elsewhere=True)

    def sweep(self, live: Callable[[str], bool]) -> None:
        for name, job in controller.list_jobs(self._prefix).items():
            if job.state == "PENDING" and not live(name.removeprefix(self._prefix).rpartition("-")[0]):
                controller.cancel(name, job.id)

    def _inspect(self, handle: Handle) -> Status:
        tracked, name, now = self._tracked.get(handle.attempt) or _TrackedJob(), handle.state["name"], time.monotonic()
        scratch = self.context.folder(handle.attempt).scratch
        job = self._jobs.get(name, FORGOTTEN if self._listed_at > tracked.since else None)
        interval_s = min((now - tracked.changed_at) / 10, _MAX_READ_INTERVAL_S)
        if now - tracked.read_at >= interval_s or (job and job.state in ENDED):
            files = JobFiles.read(scratch, name)
            if files != tracked.files:
                tracked.files, tracked.changed_at = files, now
            tracked.read_at = now
        if job and job.state not in ENDED and self._listed_at < tracked.changed_at and tracked.files.started:
            job = None  # from before it started
        status = status_of(tracked.files, job, scratch)
        return Pending(self._query_error) if self._query_error and isinstance(status, Pending) else status

    def _query_due(self) -> bool:
        """Return whether to ask Slurm now. One query serves all attempts, however many there are."""
        now, overdue_poll_s = time.monotonic(), max(self.options.poll_s / _OVERDUE_SPEEDUP, 1)

        def overdue(tracked: _TrackedJob) -> bool:
            if now - tracked.changed_at > self.options.poll_s or tracked.files.conclusive:
                return False
            unexplained = not tracked.files.started and self._listed_at < tracked.since + overdue_poll_s < now
            return unexplained or tracked.files.exit is not None

        if not self._tracked or now - self._asked_at < overdue_poll_s:
            return False
        return now - self._asked_at >= self.options.poll_s or any(map(overdue, list(self._tracked.values())))

    def _names(self, attempt: str) -> list[str]:
        """Return the names of the jobs that were, or may have been, submitted for an attempt."""
        return [path.stem for path in self.context.folder(attempt).scratch.glob("*.id")]

    def _withdraw(self, attempt: str, name: str) -> bool:
        """Withdraw a job's ticket. Return whether the job has not run the command, and so never will."""
        scratch = self.context.folder(attempt).scratch
        with suppress(FileNotFoundError):
            (scratch / f"{name}.ticket").rename(scratch / f"{name}.withdrawn")
        return (scratch / f"{name}.withdrawn").exists()

    def _handle(self, attempt: str, name: str) -> Handle:
        job_id = ""
        with suppress(FileNotFoundError):
            job_id = (self.context.folder(attempt).scratch / f"{name}.id").read_text(errors="replace")
        job_id = job_id.partition(";")[0].strip()
        return Handle(self.context.name, attempt, {"name": name, "id": job_id if job_id.isdecimal() else ""})
