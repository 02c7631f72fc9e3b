"""The contract suite: the tests that every backend must pass. It needs pytest."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pytest
from msgspec import json
from msgspec.structs import replace

from task_agent.backend import Backend, Exited, Job, Lost, Running, Setup
from task_agent.backend.job import job_environment
from task_agent.backend.loading import make_backend
from task_agent.model.attempt import Handle
from task_agent.model.logs import Part
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import remove_tree
from task_agent.node.paths import Paths

T = TypeVar("T")
DEADLINE_S = 180
WAITS = "print('ready', flush=True)\nimport time\ntime.sleep(3600)\n"


class Bench:
    """Drives a backend as the worker does. Tests get one as the fixture `bench`.

    Args:
        queue: The queue that names and configures the backend.
        paths: The agent's folders, which are created.
    """

    def __init__(self, queue: QueueSettings, paths: Paths) -> None:
        self.queue, self.paths = queue, paths
        self.jobs: list[Job] = []
        paths.create()

    def backend(self) -> Backend[Any, Any]:
        """Return a new backend object, as after a crash of the worker."""
        return make_backend(self.queue, self.paths)

    def job(self, script: str, *args: str, command: Command | None = None, **variables: str) -> Job:
        """Return a new job, with its code in place.

        Args:
            script: The Python code that it runs.
            *args: The script's arguments.
            command: A command to run in place of the script.
            **variables: The task's own variables.
        """
        attempt = f"{len(self.jobs) + 1}.1"
        folder = AttemptFolder.of(self.paths, attempt)
        folder.create()
        cwd = folder.code / "sub folder"
        cwd.mkdir(parents=True)
        (cwd / "main.py").write_text(script)
        command = command or Command("python", ("main.py", *args))
        spec = TaskSpec("contract", command, workdir=cwd.name, environment=variables)
        environment = job_environment(attempt, folder, self.queue, variables)
        setup = Setup(self.paths, folder, environment, inherited=self.queue.inherited)
        self.jobs.append(Job(attempt, spec, self.queue, (), folder, folder.code, cwd, environment, setup))
        return self.jobs[-1]

    def start(self, job: Job) -> Handle:
        """Prepare and start a job. Return its handle, after a round trip through JSON."""
        backend = self.backend()
        return json.decode(json.encode(backend.start(job, backend.prepare(job))), type=Handle)

    def log(self, handle: Handle) -> str:
        """Return the command's output so far."""
        log = AttemptFolder.of(self.paths, handle.attempt).log(Part.TASK)
        return log.read_bytes().decode(errors="replace") if log.exists() else ""

    def until(self, condition: Callable[[], T | None], explain: Callable[[], str] = lambda: "") -> T:
        """Poll until the condition returns a true value, and return that. Fail after DEADLINE_S.

        Args:
            condition: What to poll.
            explain: Returns what the failure should say besides.
        """
        deadline = time.monotonic() + DEADLINE_S
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out after {DEADLINE_S} s. {explain()}"
            time.sleep(0.05)
        return result

    def ready(self, handle: Handle) -> None:
        """Wait until the command is running and has printed `ready`."""
        backend = self.backend()

        def is_ready() -> bool:
            [status] = backend.inspect([handle])
            assert not isinstance(status, Exited | Lost), f"{status}\n{self.log(handle)}"
            return isinstance(status, Running) and "ready" in self.log(handle)

        self.until(is_ready, lambda: self._describe(handle, "be running and log `ready`"))

    def end(self, handle: Handle) -> Exited | Lost:
        """Wait for the attempt to end, and return its status."""
        backend = self.backend()

        def final_status() -> Exited | Lost | None:
            [status] = backend.inspect([handle])
            return status if isinstance(status, Exited | Lost) else None

        return self.until(final_status, lambda: self._describe(handle, "end"))

    def _describe(self, handle: Handle, expected: str) -> str:
        [status] = self.backend().inspect([handle])
        tail = self.log(handle)[-1000:]
        return f"Attempt {handle.attempt} should {expected}, but `inspect` returns {status}. Its log ends in {tail!r}"

    def exit_code(self, handle: Handle) -> int | None:
        """Wait for the attempt to end, and return its exit code. Fail if it is lost."""
        status = self.end(handle)
        assert isinstance(status, Exited), f"{status}\n{self.log(handle)}"
        return status.code

    def close(self) -> None:
        """Kill and destroy all jobs."""
        for job in self.jobs:
            if handle := self.backend().find(job.attempt):
                self.backend().stop(handle, 0)
                self.end(handle)
            self.backend().destroy(job.attempt)


def processes_with(argument: str) -> list[psutil.Process]:
    """Return this machine's processes that have this argument in their command line."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if argument in process.cmdline():
                found.append(process)
    return found


class BackendContract:
    """Subclass this in your tests, and add a `queue` fixture that returns the `QueueSettings` for your backend."""

    def stop_from_outside(self, bench: Bench, handle: Handle, token: str) -> None:
        """End a running command gracefully, without the agent: as a shutdown or a cluster's administrator would.

        By default, this sends SIGTERM to the command's parent. Override it if that is not on this machine.

        Args:
            bench: The test's bench.
            handle: The attempt.
            token: An argument that only this command has.
        """
        commands = processes_with(token)
        if not commands:
            pytest.skip("the command does not run on this machine; override stop_from_outside")
        os.kill(max(commands, key=lambda process: len(process.parents())).ppid(), signal.SIGTERM)

    @pytest.fixture
    def paths(self, tmp_path: Path) -> Paths:
        """Override this to share a cache between the tests, or to use another file system."""
        return Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache")

    @pytest.fixture
    def bench(self, queue: QueueSettings, paths: Paths) -> Iterator[Bench]:
        bench = Bench(replace(queue, stop_grace_s=DEADLINE_S * 2), paths)
        yield bench
        bench.close()

    def test_it_is_usable_here(self, bench: Bench) -> None:
        assert [check for check in bench.backend().probe() if not check.ok] == []

    def test_the_command_gets_what_the_job_says_and_its_files_stay(self, bench: Bench) -> None:
        script = (
            "import os, sys\n"
            "print(ascii([sys.argv[1:], os.environ['ODD'], os.path.basename(os.getcwd())]), flush=True)\n"
            "print('gpus', os.environ.get('CUDA_VISIBLE_DEVICES') or None, file=sys.stderr)\n"
            "print('private', open(os.environ['PRIVATE']).read(), file=sys.stderr)\n"
            "open('model.pt', 'w').write('weights')\n"
            "open(os.environ['TASK_AGENT_OUTPUT_DIR'] + '/checkpoint', 'w').write('epoch 3')\n"
        )
        odd = "a b 'c' \"d\" $HOME $(id) `id` ;\n-x é"
        job = bench.job(script, odd, "", "--flag", ODD=odd)
        job.environment["PRIVATE"] = str(job.folder.private / "key")
        (job.folder.private / "key").write_text("letmein")
        handle = bench.start(job)
        assert bench.exit_code(handle) == 0, bench.log(handle)
        expected = [ascii([[odd, "", "--flag"], odd, "sub folder"]), "gpus None", "private letmein"]
        assert sorted(bench.log(handle).splitlines()) == sorted(expected)
        bench.backend().destroy(job.attempt)
        bench.backend().destroy(job.attempt)
        assert (job.cwd / "model.pt").read_text() == "weights"
        assert (job.folder.output / "checkpoint").read_text() == "epoch 3"
        remove_tree(job.folder.path)
        remove_tree(job.folder.tree)

    def test_the_tasks_variables_outrank_the_queues_and_the_agents_outrank_both(self, bench: Bench) -> None:
        names = ("OF_QUEUE", "OF_TASK", "TASK_AGENT_ATTEMPT", "CUDA_VISIBLE_DEVICES")
        inherited = {**os.environ, **dict.fromkeys(names, "daemon")}
        bench.queue = replace(bench.queue, inherited=inherited, environment=dict.fromkeys(names, "queue"))
        script = "import os, sys\nprint(*(os.environ.get(name) or None for name in sys.argv[1:]))\n"
        handle = bench.start(bench.job(script, *names, command=None, **dict.fromkeys(names[1:], "task")))
        assert bench.exit_code(handle) == 0, bench.log(handle)
        assert bench.log(handle) == "queue task 1 None\n"

    def test_a_second_start_launches_nothing_and_the_result_outlives_the_backend(self, bench: Bench) -> None:
        job = bench.job("print('once')\nraise SystemExit(7)\n")
        assert bench.backend().find(job.attempt) is None
        backend = bench.backend()
        prepared = backend.prepare(job)
        backend.start(job, prepared)
        bench.backend().start(job, prepared)
        found = bench.backend().find(job.attempt)
        assert found
        assert bench.exit_code(found) == 7
        bench.backend().stop(found, 0)
        assert bench.exit_code(found) == 7
        assert bench.log(found) == "once\n"

    def test_stop_lets_a_handler_save(self, bench: Bench) -> None:
        handler = "import signal, sys\nsignal.signal(signal.SIGTERM, lambda *_: (print('saved'), sys.exit(3)))\n"
        handle = bench.start(bench.job(handler + WAITS))
        bench.ready(handle)
        bench.backend().stop(handle, DEADLINE_S * 2)
        assert bench.exit_code(handle) == 3
        assert bench.log(handle) == "ready\nsaved\n"

    def test_stop_without_grace_ends_a_task_that_ignores_sigterm(self, bench: Bench) -> None:
        token = os.urandom(8).hex()
        handle = bench.start(bench.job("import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + WAITS, token))
        bench.ready(handle)
        bench.backend().stop(handle, DEADLINE_S * 2)
        bench.ready(handle)
        bench.backend().stop(handle, 0)
        assert bench.exit_code(handle) != 0
        assert processes_with(token) == []

    def test_a_stop_from_outside_is_no_success_even_if_the_command_exits_with_0(self, bench: Bench) -> None:
        handler = "import signal, sys\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
        token = os.urandom(8).hex()
        handle = bench.start(bench.job(handler + WAITS, token))
        bench.ready(handle)
        self.stop_from_outside(bench, handle, token)
        status = bench.end(handle)
        assert isinstance(status, Lost) or status.reason, status
        assert processes_with(token) == []

    def test_a_command_that_ends_just_before_its_stop_keeps_its_result(self, bench: Bench) -> None:
        # The child keeps the attempt alive for a moment, so that the stop arrives before the backend reports the end.
        script = (
            "import os, signal, time\n"
            "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
            "command = os.getpid()\n"
            "if os.fork():\n"
            "    os._exit(7)\n"
            "while os.path.exists(f'/proc/{command}'):\n"
            "    time.sleep(0.01)\n"
            "time.sleep(0.2)\n"
            "print('ended', flush=True)\n"
            "time.sleep(1.5)\n"
        )
        handle, backend = bench.start(bench.job(script)), bench.backend()
        bench.until(lambda: isinstance(backend.inspect([handle])[0], Exited | Lost) or "ended" in bench.log(handle))
        backend.stop(handle, DEADLINE_S * 2)
        status = bench.end(handle)
        assert isinstance(status, Exited), status
        assert (status.code, status.reason, status.by_itself) == (7, None, True)

    def test_a_daemonised_grandchild_is_gone_by_the_end(self, bench: Bench) -> None:
        script = (
            "import os, signal, time\n"
            "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
            "if os.fork() == 0:\n"
            "    os.setsid()\n"
            "    if os.fork() == 0:\n"
            "        time.sleep(3600)\n"
            "    os._exit(0)\n"
            "os.wait()\n"
        )
        token = os.urandom(8).hex()
        assert bench.exit_code(bench.start(bench.job(script, token))) == 0
        assert processes_with(token) == []

    def test_one_call_inspects_many_and_a_huge_log_is_whole(self, bench: Bench) -> None:
        lines = 200_000
        loud = bench.start(bench.job(f"import sys\nsys.stdout.write(''.join(f'{{n}}\\n' for n in range({lines})))\n"))
        program = bench.start(bench.job("", command=Command("program", ("sh", "-c", "python -c 'exit(5)'"))))
        backend = bench.backend()
        bench.until(lambda: all(isinstance(status, Exited) for status in backend.inspect([program, loud])))
        assert [status.code for status in backend.inspect([program, loud]) if isinstance(status, Exited)] == [5, 0]
        assert bench.log(loud).split() == [str(number) for number in range(lines)]

    def test_opening_stderr_by_name_does_not_empty_the_log(self, bench: Bench) -> None:
        script = "echo one; echo two >/dev/stdout; echo three >/dev/stderr"
        handle = bench.start(bench.job("", command=Command("program", ("sh", "-ec", script))))
        assert bench.exit_code(handle) == 0, bench.log(handle)
        assert sorted(bench.log(handle).split()) == ["one", "three", "two"]

    def test_destroying_what_never_started_is_no_error(self, bench: Bench) -> None:
        job = bench.job("")
        bench.backend().prepare(job)
        bench.backend().destroy(job.attempt)
        assert bench.backend().find(job.attempt) is None
