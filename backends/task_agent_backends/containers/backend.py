"""The backend for an engine on this machine. The engine is the task's parent, so it needs no shim."""

import dataclasses
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

from msgspec.structs import replace

from task_agent import envs
from task_agent.backend import Backend, BackendContext, Check, Exited, Handle, Job, Lost, Reason, Running, Status
from task_agent.model.errors import TaskAgentError
from task_agent.model.logs import Part
from task_agent.node.clock import boot_id
from task_agent.node.disk.files import write_atomically
from task_agent_backends.containers.containers import Containers
from task_agent_backends.containers.control import exports
from task_agent_backends.containers.engine import KILLED, Engine, Spec, State
from task_agent_backends.containers.export import export
from task_agent_backends.containers.options import EngineOptions, check_image_name
from task_agent_backends.containers.sandbox import Sandbox, never_ready

_OUT_OF_MEMORY = "the kernel killed it, or one of its processes, for lack of memory"
_GONE = State(created=False, ended=False, code=KILLED, out_of_memory=False)


class Launch(NamedTuple):
    sandbox: Sandbox
    spec: Spec


class ContainerBackend(Backend[EngineOptions, Launch]):
    Adapter: ClassVar[type[Engine]]
    Options = EngineOptions
    runs_images = True
    poll_s = 30.0  # the end of a container wakes the worker

    def __init__(self, options: EngineOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self.engine = self.Adapter(options.host)
        self._containers = Containers(self.engine, context, options.host_paths)
        self._watched: set[str] = set()  # attempts for whose container a thread waits
        self._announced: dict[str, BinaryIO] = {}
        self._all_asked_at = 0.0

    def probe(self, thorough: bool = False) -> list[Check]:
        try:
            return [Check(self.engine.name, True, f"version {self.engine.version()} at {self.engine.host}")]
        except TaskAgentError as error:
            return [Check(self.engine.name, False, error.message, error.hint)]

    def prepare(self, job: Job) -> Launch:
        sandbox = Sandbox(self._containers, self.options, job)
        job, python = self._steered(dataclasses.replace(job, environment=sandbox.spec["environment"]))
        if sandbox.scripts and not envs.has_requirements(job):  # then it is the scripts that decide which Python runs
            found = shlex.quote(python) if python else '"$(command -v python || echo python3)"'
            words = (found if word == "\0" else shlex.quote(word) for word in job.spec.command.argv("\0"))
            return Launch(sandbox, sandbox.for_task(f"exec {' '.join(words)}", (), python or "python3"))
        environment = envs.prepare(job, existing_python=Path(python) if python else None, runner=sandbox)
        argv = job.spec.command.argv(environment.python)
        body = exports(environment.variables("\0")) + f"exec {shlex.join(argv)}"
        return Launch(sandbox, sandbox.for_task(body, environment.mounts, environment.python))

    def start(self, job: Job, prepared: Launch) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        name = self._containers.name(job.attempt)
        prepared.sandbox.open_log(Part.TASK)
        self.engine.create(name, prepared.spec)
        write_atomically(job.folder.scratch / "boot", boot_id().encode())
        self._announce(job.attempt)
        prepared.sandbox.start(name)
        return Handle(self.context.name, job.attempt)

    def find(self, attempt: str) -> Handle | None:
        name = self._containers.name(attempt)
        state = self.engine.state(name)
        if state and state.created:
            self.engine.remove(name)  # a dead worker's request to start it may still be on its way
            state = None
        ran = state or self._containers.control(attempt).record() or self._rebooted(attempt)
        return Handle(self.context.name, attempt) if ran else None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        # Were the engine always asked, each start and end would cost a request for every other container.
        ask_all = time.monotonic() - self._all_asked_at > self.poll_s
        statuses = [
            Running() if handle.attempt in self._watched and not ask_all else self._inspect(handle.attempt)
            for handle in handles
        ]
        if ask_all:
            self._all_asked_at = time.monotonic()
        return statuses

    def stop(self, handle: Handle, grace_s: float) -> None:
        with suppress(OSError):
            self._containers.control(handle.attempt).put("stop", b"")
        self.engine.signal(self._containers.name(handle.attempt), "SIGTERM" if grace_s else "SIGKILL")

    def destroy(self, attempt: str) -> None:
        if pipe := self._announced.pop(attempt, None):
            pipe.close()
        self._containers.clear(attempt)
        envs.release(self.context.paths, self.context.folder(attempt))

    def sweep(self, live: Callable[[str], bool]) -> None:
        self._containers.sweep(live)

    def export(self, job: Job, target: str, globally: bool) -> Path:
        """For `task-agent build`. Returns where the attempt's folder is in the new image."""
        check_image_name(target)
        return export(Sandbox(self._containers, self.options, job, needs_server=False), target, globally)

    def _steered(self, job: Job) -> tuple[Job, str]:
        """Return the job and the interpreter, after the variables by which a task asks for its image's own Python."""
        names = (job.conventions.skip_install_variable, job.conventions.image_python_variable)
        values = [job.environment.get(name, "") if name else "" for name in names]
        no_install, python = ("" if value.lower() in ("0", "false", "no") else value for value in values)
        if no_install or python:
            spec = replace(job.spec, requirements=replace(job.spec.requirements, python=None))
            packages = replace(job.queue.packages, source="none") if no_install else job.queue.packages
            job = dataclasses.replace(job, spec=spec, queue=replace(job.queue, packages=packages))
        return job, python if python.startswith("/") else self.options.python

    def _inspect(self, attempt: str) -> Status:
        state = self.engine.state(self._containers.name(attempt))
        if not (state and state.running):
            return self._ending(attempt, state or _GONE)
        if attempt not in self._watched:
            self._announce(attempt)
            self._watched.add(attempt)
            threading.Thread(target=self._watch, args=[attempt], daemon=True).start()
        return Running()

    def _announce(self, attempt: str) -> None:
        if attempt not in self._announced:
            with suppress(FileNotFoundError):
                self._announced[attempt] = self._containers.control(attempt).announce_worker()

    def _watch(self, attempt: str) -> None:
        try:
            self.engine.wait(self._containers.name(attempt))
        except TaskAgentError:
            time.sleep(1)  # `inspect` then asks the engine, and watches again once that answers
        finally:
            self._watched.discard(attempt)
            self.context.wake()

    def _ending(self, attempt: str, state: State) -> Exited | Lost:
        """init.sh's record outranks the engine, which may have been told to start or remove the container since."""
        control = self._containers.control(attempt)
        record, asked = control.record(), (control.path / "stop").exists()
        log_was_cut = "draining" in record and "drained" not in record
        if recorded := record.get("exited", "").isdecimal() and not log_was_cut:
            code, at = int(record["exited"]), (control.path / "record").stat().st_mtime
            exited = partial(
                Exited, at=at, by_itself="told" not in record, synced="synced" in record, killed=control.killed()
            )
        elif self._rebooted(attempt):
            return Lost("the machine restarted while it ran")
        else:
            code, exited = state.code, partial(Exited)
        if asked and ("told" in record or not recorded):
            return exited(code)
        if code and (state.out_of_memory or "out-of-memory" in record):
            return exited(code, Reason.OUT_OF_MEMORY, _OUT_OF_MEMORY)
        if "told" in record:
            return exited(code, Reason.INTERRUPTED, "its container was stopped from outside, as at a shutdown")
        if not record and state.ended and code != KILLED:
            output = self.engine.output(self._containers.name(attempt))
            return exited(None, Reason.SETUP_FAILED, f"its container did not start: {output}")
        if not recorded:
            return Lost("its container was killed or removed from outside")
        return exited(code) if "ready" in record else exited(None, Reason.SETUP_FAILED, never_ready(code))

    def _rebooted(self, attempt: str) -> bool:
        boot = self.context.folder(attempt).scratch / "boot"
        return boot.exists() and boot.read_text() != boot_id()
