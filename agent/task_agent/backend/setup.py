"""The tools with which an attempt is set up: its log, subprocesses, locks and waits, all of which can be cancelled."""

import itertools
import math
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TypedDict, Unpack

from msgspec.structs import replace

from task_agent.model.attempt import Facts
from task_agent.model.errors import Cancelled, PrepareFailed, ToolKilled
from task_agent.model.logs import Part
from task_agent.model.secrets import mask_secrets
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import append
from task_agent.node.disk.locks import locked
from task_agent.node.environment import MARKER, inherited_environment
from task_agent.node.logs.secret_list import add_secrets, read_secrets
from task_agent.node.paths import Paths
from task_agent.threads import in_background

_KEPT_OUTPUT_BYTES = 64 << 10


class ToolResult(NamedTuple):
    """How a tool ended.

    Attributes:
        code: Its exit code.
        stdout: Its standard output, if that was captured.
        output: The last 64 KiB of everything else that it printed.
    """

    code: int
    stdout: bytes
    output: str


class _FactFields(TypedDict, total=False):
    commit: str | None
    python: str | None
    packages: tuple[str, ...] | None
    conda_packages: tuple[str, ...] | None
    image: str | None
    environment_reused: bool | None
    substitutions: tuple[str, ...]


class Setup:
    """The setup of one attempt, which a backend gets as `job.setup`.

    When the attempt is aborted, every method that waits raises Cancelled. Let that exception pass.

    Attributes:
        paths: The agent's folders.
        folder: The attempt's folders.
        environment: The variables that `run` gives to tools.
        facts: What `record` has recorded so far.
    """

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
        self.environment = {**inherited_environment(inherited), **environment}
        self.facts = Facts()
        self._on_phase = on_phase
        self._log = folder.log(part)
        self._cancelled = threading.Event()
        self._locks: list[int] = []

    def phase(self, name: str) -> None:
        """Begin a phase with this name. `task-agent run` displays it, and `task-agent show` gives its duration."""
        self.check()
        self._on_phase(name)

    def say(self, text: str) -> None:
        """Write a message to the log, with `task-agent: ` before each line."""
        self.write("".join(f"task-agent: {line}\n" for line in text.splitlines()).encode(errors="replace"))

    def write(self, data: bytes) -> None:
        """Write bytes to the log as they are."""
        append(self._log, data)

    def secret(self, *values: str) -> None:
        """Mask these values in the attempt's logs. Call this before anything can print them."""
        add_secrets(self.folder, values)

    def known_secrets(self) -> set[str]:
        """Return all values that are masked in the attempt's logs."""
        return read_secrets(self.folder)

    def mask(self, value: Any) -> Any:
        """Return a copy of a string, list or dict in which known secrets, and what looks secret, are masked."""
        return mask_secrets(value, self.known_secrets())

    def record(self, **facts: Unpack[_FactFields]) -> None:
        """Record what the attempt really got. The keywords are fields of `Facts`."""
        self.facts = replace(self.facts, **facts)

    def substituted(self, what: str) -> None:
        """Log and record a difference from what the task asked for."""
        self.say(what)
        self.record(substitutions=(*self.facts.substitutions, what))

    def cancel(self) -> None:
        """Cancel the setup. The worker calls this from another thread."""
        self._cancelled.set()

    def check(self, wait_s: float = 0) -> None:
        """Check that the setup should go on.

        Args:
            wait_s: How long to sleep first. A cancel ends the sleep.

        Raises:
            Cancelled: The attempt was told to stop.
        """
        if self._cancelled.wait(wait_s):
            raise Cancelled("the attempt was told to stop")

    def wait_for(self, call: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Make a blocking call on another thread and wait for it. On a cancel or a timeout, it is left running.

        Args:
            call: The call. What it raises is raised here.
            timeout_s: How long to wait.

        Returns:
            Whether it returned in time.

        Raises:
            Cancelled: The attempt was told to stop.
        """
        future = in_background(call)
        deadline = time.monotonic() + timeout_s
        while not futures.wait([future], 0.05).done:
            self.check()
            if time.monotonic() > deadline:
                return False
        future.result()
        return True

    def cache_folder(self, name: str) -> Path:
        """Return a folder in the agent's cache that tasks share. It is not evicted until this attempt has ended.

        Args:
            name: The folder's name. It is created if need be.
        """
        entry = CacheEntry.of(self.paths.cache, "data", name)
        with self.lock(entry.lock, f"the cache {name}", shared=True):
            entry.pin(self.folder)
        entry.path.mkdir(exist_ok=True)
        return entry.path

    @contextmanager
    def lock(self, path: Path, waiting_for: str, shared: bool = False) -> Iterator[None]:
        """Hold a lock among all workers. Tools inherit it, so it stays held while one outlives a killed worker.

        Args:
            path: The lock file. It is created if need be.
            waiting_for: What the log says that the attempt is waiting for, if the wait lasts a second.
            shared: Take a shared lock, not an exclusive one.

        Raises:
            Cancelled: The attempt was told to stop while it waited.
        """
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
    ) -> ToolResult:
        """Run a tool on this machine, and wait for it.

        Args:
            argv: Its command line.
            cwd: Its working folder.
            env: Its variables, in place of `environment`.
            stdin: Its input.
            capture: Return its standard output, and keep that out of the log.
            quiet: Keep all its output out of the log.
            check: Raise if it exits with a code other than 0.

        Returns:
            Its exit code and output.

        Raises:
            PrepareFailed: It cannot be started, or it failed and `check` is set.
            ToolKilled: Something else killed it. The worker then repeats the setup.
            Cancelled: The attempt was told to stop. The tool has been killed.
        """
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
            result = ToolResult(process.returncode, captured.read(), output)
        if result.code in (-signal.SIGKILL, -signal.SIGTERM):
            raise ToolKilled(f"{Path(argv[0]).name} was killed by signal {-result.code}", "check for lack of memory")
        if check and result.code:
            detail = f": {output.strip()}" if quiet else "; its output is above"
            raise PrepareFailed(f"{Path(argv[0]).name} exited with code {result.code}{detail}")
        return result

    def _follow(self, process: subprocess.Popen[bytes], reader: int, quiet: bool) -> bytes:
        """Copy a tool's output to the log until the tool exits, and return the end of that output."""
        output = b""
        readable = select.poll()
        readable.register(reader, select.POLLIN)
        try:
            while True:
                self.check()
                # Not only end of file: a daemon that the tool left behind may hold the pipe open.
                exited = process.poll() is not None
                if readable.poll(0 if exited else 50):
                    data = os.read(reader, 1 << 16)
                    if not data:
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
