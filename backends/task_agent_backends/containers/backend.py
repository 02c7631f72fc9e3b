"""The backend for a container engine on this machine. The engine is the task's parent, so there is no shim."""

import dataclasses
import shlex
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

from msgspec.structs import replace

from task_agent import envs
from task_agent.backend import (
    Backend,
    BackendContext,
    Cause,
    Check,
    Clock,
    Exited,
    ExitRecord,
    Handle,
    Job,
    Lost,
    Part,
    Reason,
    Running,
    Status,
    TaskAgentError,
    write_atomically,
)
from task_agent_backends.containers.engine import KILLED, ContainerSpec, ContainerState, Engine
from task_agent_backends.containers.export import export
from task_agent_backends.containers.manager import ContainerManager
from task_agent_backends.containers.options import EngineOptions
from task_agent_backends.containers.sandbox import Sandbox, never_ready_message
from task_agent_backends.images.options import check_image_name
from task_agent_backends.shell import command_line, exports

_REMOVED = ContainerState(created=False, ended=False, code=KILLED, out_of_memory=False)


class PreparedContainer(NamedTuple):
    sandbox: Sandbox
    spec: ContainerSpec


class ContainerBackend(Backend[EngineOptions, PreparedContainer]):
    """Runs each attempt in a container. A subclass names the engine's adapter."""

    Adapter: ClassVar[type[Engine]]
    Options = EngineOptions
    runs_images = True
    runs_on_host = False
    poll_s = 30.0  # the end of a container wakes the worker

    def __init__(self, options: EngineOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self.engine = self.Adapter(options.host)
        self._containers = ContainerManager(self.engine, context, options.host_paths)
        self._watched: set[str] = set()  # attempts for whose container a thread waits
        self._announced: dict[str, BinaryIO] = {}  # by attempt: the pipe that shows init.sh that a worker lives
        weakref.finalize(self, _close_pipes, self._announced)
        self._all_asked_at = 0.0

    def probe(self, thorough: bool = False) -> list[Check]:
        try:
            return [Check(self.engine.name, True, f"version {self.engine.version()} at {self.engine.host}")]
        except TaskAgentError as error:
            return [Check(self.engine.name, False, error.message, error.hint)]

    def prepare(self, job: Job) -> PreparedContainer:
        sandbox = Sandbox(self._containers, self.options, job)
        job, python = self._apply_conventions(dataclasses.replace(job, environment=sandbox.spec["environment"]))
        command = job.spec.command
        if sandbox.scripts and not envs.has_requirements(job):  # then the scripts decide which Python runs
            program, *args = command.argv(python or "python")
            look_up = command.kind == "python" and not python
            program = '"$(command -v python || echo python3)"' if look_up else shlex.quote(program)
            body = f"exec {program} {command_line(*args)}"
            return PreparedContainer(sandbox, sandbox.task_spec(body, (), python or "python3"))
        environment = envs.prepare(job, existing_python=Path(python) if python else None, runner=sandbox)
        # Activated by the shell, since the image's entry point and the setup scripts may have changed PATH.
        activation = environment.variables(path="")
        body = f'export PATH={shlex.quote(activation.pop("PATH"))}"$PATH"\n'
        body += exports(activation) + command_line("exec", *command.argv(environment.python))
        return PreparedContainer(sandbox, sandbox.task_spec(body, environment.mounts, environment.python))

    def start(self, job: Job, prepared: PreparedContainer) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        name = self._containers.name(job.attempt)
        prepared.sandbox.open_log(Part.TASK)
        self.engine.create(name, prepared.spec)
        write_atomically(job.folder.scratch / "boot", Clock().boot_id().encode())
        self._announce_worker(job.attempt)
        prepared.sandbox.start(name)
        return Handle(self.context.name, job.attempt)

    def find(self, attempt: str) -> Handle | None:
        name = self._containers.name(attempt)
        state = self.engine.state(name)
        if state and state.created:
            self.engine.remove(name)  # a dead worker's request to start it may still be on its way
            state = None
        may_have_run = state or self._containers.control(attempt).notes() or self._rebooted(attempt)
        return Handle(self.context.name, attempt) if may_have_run else None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        # If the engine were always asked, each start and end would cost a request for every other container.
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
        pipe = self._announced.pop(attempt, None)
        if pipe:
            pipe.close()
        self._containers.clear(attempt)
        envs.release(self.context.paths, self.context.folder(attempt))

    def sweep(self, live: Callable[[str], bool]) -> None:
        self._containers.sweep(live)

    def export(self, job: Job, target: str, globally: bool) -> Path:
        check_image_name(target)
        return export(Sandbox(self._containers, self.options, job, needs_server=False), target, globally)

    def _apply_conventions(self, job: Job) -> tuple[Job, str]:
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
            return self._final_status(attempt, state or _REMOVED)
        if attempt not in self._watched:
            self._announce_worker(attempt)
            self._watched.add(attempt)
            threading.Thread(target=self._wake_at_exit, args=[attempt], daemon=True).start()
        return Running()

    def _announce_worker(self, attempt: str) -> None:
        if attempt not in self._announced:
            with suppress(FileNotFoundError):
                self._announced[attempt] = self._containers.control(attempt).announce_worker()

    def _wake_at_exit(self, attempt: str) -> None:
        try:
            self.engine.wait(self._containers.name(attempt))
        except TaskAgentError:
            time.sleep(1)  # `inspect` then asks the engine, and watches again once that answers
        finally:
            self._watched.discard(attempt)
            self.context.wake()

    def _final_status(self, attempt: str, state: ContainerState) -> Exited | Lost:
        """Return how a container ended. Its record outranks the engine, as anyone may have restarted or removed it."""
        control = self._containers.control(attempt)
        notes, record = control.notes(), control.exit_record()
        log_was_cut = "draining" in notes and "drained" not in notes
        if not record or (log_was_cut and not record.status().reason):
            return self._status_without_record(attempt, state)
        if record.cause is Cause.ITSELF and record.code and state.out_of_memory:
            record = replace(record, cause=Cause.OUT_OF_MEMORY)
        if record.cause is Cause.ITSELF and "ready" not in notes:
            message = never_ready_message(record.code)
            return dataclasses.replace(record.status(), code=None, reason=Reason.SETUP_FAILED, message=message)
        return record.status()

    def _status_without_record(self, attempt: str, state: ContainerState) -> Exited | Lost:
        control = self._containers.control(attempt)
        if self._rebooted(attempt):
            return Lost("the machine restarted while it ran")
        if (control.path / "stop").exists():
            return Exited(state.code)
        if state.code and state.out_of_memory:
            return ExitRecord(state.code, Cause.OUT_OF_MEMORY).status()
        if not control.notes() and state.ended and state.code != KILLED:
            output = self.engine.output(self._containers.name(attempt))
            return Exited(None, Reason.SETUP_FAILED, f"its container did not start: {output}")
        return Lost("its container was killed or removed from outside")

    def _rebooted(self, attempt: str) -> bool:
        boot = self.context.folder(attempt).scratch / "boot"
        return boot.exists() and boot.read_text() != Clock().boot_id()


def _close_pipes(pipes: dict[str, BinaryIO]) -> None:
    for pipe in pipes.values():
        pipe.close()
