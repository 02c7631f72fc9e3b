"""The `slurm` backend.

An attempt's records are in its scratch folder: `NAME.ticket`, which the job of that name renames to `NAME.taken`
before it runs the command; `NAME.id`, which sbatch writes itself; and the job's `exit`.
"""

import math
import os
import shutil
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
    Handle,
    Job,
    Pending,
    PrepareFailed,
    Status,
)
from task_agent.model.logs import Part
from task_agent.node.disk.files import open_log, write_atomically
from task_agent.node.disk.locks import locked
from task_agent.node.environment import MARKER
from task_agent_backends import log_copier
from task_agent_backends.clusters import exports, gpus_wanted, line
from task_agent_backends.slurm import checks, controller, guarding
from task_agent_backends.slurm.controller import Listed
from task_agent_backends.slurm.options import SlurmOptions
from task_agent_backends.slurm.status import ENDED, FORGOTTEN, OUTPUT, Traces, status_of

JOB_SCRIPT = Path(__file__).with_name("job.sh")
STOP, KILL = signal.SIGVTALRM.value, signal.SIGPROF.value  # as job.sh takes them
_HURRY = 5  # how many times more often than `poll` Slurm is asked while an answer is overdue
_MAX_LOOK_INTERVAL_S = 2.0  # spares the shared file system


class Launch(NamedTuple):
    script: str  # launch.sh
    python: str


@dataclass
class _Watched:
    since: float = field(default_factory=time.monotonic)
    traces: Traces = field(default_factory=Traces)
    changed_at: float = field(default_factory=time.monotonic)
    looked_at: float = 0.0
    signal: int = 0


class SlurmBackend(Backend[SlurmOptions, Launch]):
    Options = SlurmOptions
    places_tasks = True
    place_keys = ("partition",)
    poll_s = 0.2  # looks at files; `slurm.poll` paces the controller's queries

    def __init__(self, options: SlurmOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self._prefix = f"task-agent-{context.agent_id}-"
        self._watched: dict[str, _Watched] = {}
        self._jobs: dict[str, Listed] = {}
        self._listed_at = 0.0  # when the query that gave `_jobs` began
        self._asked_at = -math.inf
        self._querying = threading.Lock()
        self._trouble = ""

    def probe(self, thorough: bool = False) -> list[Check]:
        found = [checks.check_controller()]
        if thorough and found[0].ok:
            found += [checks.check_database(self.context.paths), *checks.check_nodes(self.options, self.context.paths)]
        return found

    def prepare(self, job: Job) -> Launch:
        environment = envs.prepare(job, gpus=gpus_wanted(job) > 0)
        inherited, secret = controller.split_environment(job.queue.inherited)
        variables = {name: value for name, value in secret.items() if name.isidentifier()} | job.environment
        variables |= environment.variables((inherited | variables).get("PATH", os.defpath))
        lines = [
            "set -e\n",
            line("cd", job.cwd),
            exports({**variables, MARKER: str(job.folder.path)}),
            guarding.exec_line(job, environment),
        ]
        return Launch("".join(lines), environment.python)

    def start(self, job: Job, prepared: Launch) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        scratch = job.folder.scratch
        scratch.mkdir(exist_ok=True)
        name = f"{self._prefix}{job.attempt}-{os.urandom(2).hex()}"
        os.close(open_log(job.folder.log(Part.TASK)))
        write_atomically(scratch / "launch.sh", os.fsencode(prepared.script), durable=False)
        shutil.copy(log_copier.__file__, scratch)
        log_copier.make_spare(str(scratch / "spare"))
        asked = self.options.sbatch_arguments(gpus_wanted(job))
        own = [f"--job-name={name}", "--no-requeue", "--chdir=/", f"--output={scratch / OUTPUT}".replace("%", "%%")]
        script = [str(JOB_SCRIPT), str(scratch), name, f"{MARKER}={job.folder.path}", str(job.folder.log(Part.TASK))]
        script += [prepared.python, str(job.root), *job.spec.linked]
        # sbatch inherits the lock and writes the id, so it may outlive this process and still be heard.
        with locked(scratch / f"{name}.id") as record:
            write_atomically(scratch / f"{name}.ticket", b"")
            try:
                controller.submit([*asked, *own, *script], job.queue.inherited, stdout=record)
            except PrepareFailed:
                self._withdraw(job.attempt, name)  # Slurm lists some jobs that it refused, and `find` would adopt them
                raise
            except controller.AtLimit:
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
            unheard = not handle.state["id"] and not Traces.read(scratch, name).withdrawn
            if handle.state["id"] or (unheard and (controller.list_jobs(name) or not self._withdraw(attempt, name))):
                return handle
        return None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        for handle in handles:
            self._watched.setdefault(handle.attempt, _Watched())
        # While a slow controller keeps one call waiting, later ones go by the files alone.
        if self._query_due() and self._querying.acquire(blocking=False):
            self._asked_at = time.monotonic()
            try:
                self._jobs, self._listed_at, self._trouble = controller.list_jobs(self._prefix), self._asked_at, ""
            except BackendUnavailable as error:
                self._trouble = error.message  # jobs that end by themselves are still seen to
            finally:
                self._querying.release()
        return [self._inspect(handle) for handle in handles]

    def stop(self, handle: Handle, grace_s: float) -> None:
        watched, name = self._watched.get(handle.attempt) or _Watched(), handle.state["name"]
        number = STOP if grace_s else KILL
        if watched.signal != number or time.monotonic() - watched.changed_at > self.options.poll_s:
            if not self._withdraw(handle.attempt, name):
                controller.cancel(name, handle.state["id"], "--batch", f"--signal={number}")
            watched.signal, watched.changed_at = number, time.monotonic()

    def destroy(self, attempt: str) -> None:
        self._watched.pop(attempt, None)
        scratch = self.context.folder(attempt).scratch
        for name in self._names(attempt):
            ended = name in self._jobs and self._jobs[name].state in ENDED
            if not (ended or Traces.read(scratch, name).conclusive):
                self._withdraw(attempt, name)
                controller.cancel(name, self._handle(attempt, name).state["id"])
        envs.release(self.context.paths, self.context.folder(attempt), ran_elsewhere=True)

    def sweep(self, live: Callable[[str], bool]) -> None:
        for name, job in controller.list_jobs(self._prefix).items():
            if job.state == "PENDING" and not live(name.removeprefix(self._prefix).rpartition("-")[0]):
                controller.cancel(name, job.id)

    def _inspect(self, handle: Handle) -> Status:
        watched, name, now = self._watched.get(handle.attempt) or _Watched(), handle.state["name"], time.monotonic()
        scratch = self.context.folder(handle.attempt).scratch
        job = self._jobs.get(name, FORGOTTEN if self._listed_at > watched.since else None)
        interval_s = min((now - watched.changed_at) / 10, _MAX_LOOK_INTERVAL_S)
        if now - watched.looked_at >= interval_s or (job and job.state in ENDED):
            traces = Traces.read(scratch, name)
            if traces != watched.traces:
                watched.traces, watched.changed_at = traces, now
            watched.looked_at = now
        if job and job.state not in ENDED and self._listed_at < watched.changed_at and watched.traces.started:
            job = None  # from before it started
        status = status_of(watched.traces, job, scratch)
        return Pending(self._trouble) if self._trouble and isinstance(status, Pending) else status

    def _query_due(self) -> bool:
        """One query serves all attempts, so their number has no bearing on how often Slurm is asked."""
        now, hurried_s = time.monotonic(), max(self.options.poll_s / _HURRY, 1)

        def overdue(watched: _Watched) -> bool:
            if now - watched.changed_at > self.options.poll_s or watched.traces.conclusive:
                return False
            unexplained = not watched.traces.started and self._listed_at < watched.since + hurried_s < now
            return unexplained or watched.traces.code is not None

        if not self._watched or now - self._asked_at < hurried_s:
            return False
        return now - self._asked_at >= self.options.poll_s or any(map(overdue, list(self._watched.values())))

    def _names(self, attempt: str) -> list[str]:
        """Of the jobs that were, or may have been, submitted for it."""
        return [path.stem for path in self.context.folder(attempt).scratch.glob("*.id")]

    def _withdraw(self, attempt: str, name: str) -> bool:
        """True if that job has not run the command, and now never will."""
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
