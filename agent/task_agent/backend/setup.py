"""What the steps before a launch work with: the log, tools that can be cancelled, and locks."""

import itertools
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from msgspec.structs import replace

from task_agent.model.attempt import Facts
from task_agent.model.errors import Cancelled, PrepareFailed, ToolKilled
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.disk.locks import locked
from task_agent.node.environment import MARKER, inherited_environment
from task_agent.node.logs.secret_list import add_secrets
from task_agent.node.paths import Paths

_KEPT_OUTPUT_BYTES = 64 << 10


class Result(NamedTuple):
    code: int
    stdout: bytes  # with `capture`
    output: str  # the end of everything else that it printed


class Setup:
    """One attempt's setup. `cancel` comes from another thread; every wait here then raises Cancelled."""

    def __init__(
        self,
        paths: Paths,
        folder: AttemptFolder,
        environment: Mapping[str, str],
        on_phase: Callable[[str], None] = lambda name: None,
        part: Part = Part.SETUP,
        inherited: Mapping[str, str] | None = None,
    ) -> None:
        self.paths = paths
        self.folder = folder
        self.environment = {**inherited_environment(inherited), **environment}  # what `run` gives to tools
        self.facts = Facts()
        self._on_phase = on_phase
        self._log = folder.log(part)
        self._cancelled = threading.Event()
        self._locks: list[int] = []

    def phase(self, name: str) -> None:
        """Begins the next phase that `show` times and `run` displays."""
        self.check()
        self._on_phase(name)

    def say(self, text: str) -> None:
        self.write("".join(f"task-agent: {line}\n" for line in text.splitlines()).encode(errors="replace"))

    def write(self, data: bytes) -> None:
        append(self._log, data)

    def secret(self, *values: str) -> None:
        add_secrets(self.folder, values)

    def record(self, **facts: Any) -> None:
        """Sets fields of Facts."""
        self.facts = replace(self.facts, **facts)

    def substituted(self, what: str) -> None:
        """Logs and records a difference from what the task asked for."""
        self.say(what)
        self.record(substitutions=(*self.facts.substitutions, what))

    def cancel(self) -> None:
        self._cancelled.set()

    def check(self, wait_s: float = 0) -> None:
        """Raises Cancelled if the attempt was told to stop, or is within `wait_s`."""
        if self._cancelled.wait(wait_s):
            raise Cancelled("the attempt was told to stop")

    @contextmanager
    def lock(self, path: Path, waiting_for: str, shared: bool = False) -> Iterator[None]:
        """Holds a lock among all workers. Tools inherit it, so it lasts while one outlives a killed worker."""
        tries = itertools.count(1)

        def wait() -> None:
            if next(tries) == 50:
                self.say(f"waiting for {waiting_for}")
            self.check(0.02)

        with locked(path, shared, wait) as descriptor:
            self._locks.append(descriptor)
            try:
                yield
            finally:
                self._locks.remove(descriptor)

    def run(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        capture: bool = False,
        quiet: bool = False,
        check: bool = True,
    ) -> Result:
        """Runs a tool to its end, with its output in the log unless `quiet`. `env` replaces `self.environment`."""
        self.check()
        with TemporaryFile(dir=self.folder.path) as given, TemporaryFile(dir=self.folder.path) as captured:
            given.write(stdin)
            given.seek(0)
            reader, writer = os.pipe()
            try:
                process = subprocess.Popen(
                    argv,
                    cwd=cwd,
                    env={**(self.environment if env is None else env), MARKER: str(self.folder.path)},
                    stdin=given,
                    stdout=captured if capture else writer,
                    stderr=writer,
                    start_new_session=True,
                    pass_fds=self._locks,
                )
            except (FileNotFoundError, PermissionError) as error:
                os.close(reader)
                hint = "install it, or put it on the daemon's PATH"
                raise PrepareFailed(f"cannot run {argv[0]}: {error.strerror}", hint) from error
            finally:
                os.close(writer)
            output = self._follow(process, reader, quiet).decode(errors="replace")
            captured.seek(0)
            result = Result(process.returncode, captured.read(), output)
        if result.code in (-signal.SIGKILL, -signal.SIGTERM):
            raise ToolKilled(f"{Path(argv[0]).name} was killed by signal {-result.code}", "check for lack of memory")
        if check and result.code:
            detail = f": {output.strip()}" if quiet else "; its output is above"
            raise PrepareFailed(f"{Path(argv[0]).name} exited with code {result.code}{detail}")
        return result

    def _follow(self, process: subprocess.Popen[bytes], reader: int, quiet: bool) -> bytes:
        output = b""
        readable = select.poll()
        readable.register(reader, select.POLLIN)
        try:
            while True:
                self.check()
                # Not only end of file: a daemon that the tool left behind may hold the pipe open.
                exited = process.poll() is not None
                if readable.poll(0 if exited else 50):
                    if not (data := os.read(reader, 1 << 16)):
                        break
                    output = (output + data)[-_KEPT_OUTPUT_BYTES:]
                    if not quiet:
                        self.write(data)
                elif exited:
                    break
            while process.poll() is None:
                self.check()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
            return output
        finally:
            os.close(reader)
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
