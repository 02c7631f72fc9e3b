"""A real Worker in this process, with a backend that misbehaves on demand and a clock that the test moves."""

import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from task_agent.backend import Backend, Exited, Handle, Running
from task_agent.model.attempt import Attempt, Progress, Reason, Stop
from task_agent.model.logs import Part
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop
from task_agent.protocol.messages import Assign
from task_agent.worker.core import Worker
from tests.support.clock import MovableClock


class Engine:
    """What the scripted backend runs tasks on. It outlives workers. Its commands end when the test says so."""

    def __init__(self):
        self.statuses, self.faults, self.calls = {}, {}, defaultdict(list)
        self.ignores_sigterm, self.wake = set(), lambda: None
        self._unhang = threading.Event()

    def called(self, method, attempt):
        self.calls[method].append(attempt)
        if isinstance(fault := self.faults.get((method, attempt)), BaseException):
            raise fault
        if fault:
            fault()

    def hang(self):
        self._unhang.wait()

    def recover(self):
        self.faults.clear()
        self._unhang.set()

    def end(self, attempt, status):
        self.statuses[attempt] = status
        self.wake()


def backend_on(engine):
    class Scripted(Backend):
        def __init__(self, options, context):
            super().__init__(options, context)
            engine.wake = context.wake

        def probe(self, thorough=False):
            engine.called("probe", None)
            return []

        def prepare(self, job):
            engine.called("prepare", job.attempt)

        def start(self, job, prepared):
            engine.called("start", job.attempt)
            job.folder.scratch.mkdir(exist_ok=True)
            job.folder.log(Part.TASK).touch()
            engine.statuses[job.attempt] = Running()
            return Handle("scripted", job.attempt)

        def find(self, attempt):
            engine.called("find", attempt)
            return Handle("scripted", attempt) if attempt in engine.statuses else None

        def inspect(self, handles):
            for handle in handles:
                engine.called("inspect", handle.attempt)
            return [engine.statuses[handle.attempt] for handle in handles]

        def stop(self, handle, grace_s):
            engine.called("stop" if grace_s else "kill", handle.attempt)
            if engine.statuses[handle.attempt] == Running() and not (
                grace_s and handle.attempt in engine.ignores_sigterm
            ):
                engine.end(handle.attempt, Exited(143 if grace_s else 137))

        def destroy(self, attempt):
            engine.called("destroy", attempt)
            engine.statuses.pop(attempt, None)

    return Scripted


class Bench:
    """Plays the dispatcher, on the test's thread."""

    def __init__(self, paths):
        self.paths, self.engine, self.clock = paths, Engine(), MovableClock()
        self.attempts, self.reports, self.restarts = {}, defaultdict(list), 0
        self._worker, self.problems = None, {}

    def start_worker(self):
        """The threads of an earlier one stop for good at their next look at the clock, as if it had been killed."""
        if self._worker:
            self.clock = self.clock.abandon()
        self._loop = Loop()
        self._worker = Worker(self.paths, self._loop, self.clock, self._receive, self._restart)
        self._worker.receive(Assign(tuple(each for each in self.attempts.values() if not each.outcome)))

    @contextmanager
    def worker_dead(self):
        self.clock, self._worker = self.clock.abandon(), None
        yield
        self.start_worker()

    def _restart(self):
        self.restarts += 1
        threading.Event().wait()

    def _receive(self, report):
        self.problems = dict(report.problems)
        for id, progress in report.progress.items():
            self.attempts[id] = replace(self.attempts[id], progress=progress)
            self.reports[id].append(progress)

    def folder(self, id):
        return AttemptFolder.of(self.paths, id)

    def introduce(self):
        self._worker.receive(Assign(queues=(QueueSettings(name="q", backend="scripted"),)))

    def assign(self, id, queue=None, **spec):
        task, number = id.split(".")
        queue = QueueSettings(name="q", backend="scripted", **queue or {})
        spec = TaskSpec("job", Command("program", ("job",)), **{"files": {"train.py": b"given"}, **spec})
        progress = Progress(boot_id=self.clock.boot_id())
        self.attempts[id] = Attempt(task, int(number), queue, "cpu", (), self.clock.wall(), spec, progress=progress)
        self.folder(id).create()
        self._worker.receive(Assign((self.attempts[id],)))

    def run(self, id, queue=None, **spec):
        self.assign(id, queue, **spec)
        self.until(lambda: self.progress(id).started_at)

    def abort(self, id, **fields):
        self.attempts[id] = replace(self.attempts[id], stop=Stop(Reason.ABORTED, "aborted", **fields))
        self._worker.receive(Assign((self.attempts[id],)))

    def progress(self, id):
        return self.attempts[id].progress

    def until(self, condition, step_s=0):
        """Waits for it, and moves the clock by `step_s` before each further look."""

        deadline = time.monotonic() + 90
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out with {self.attempts}"
            self.clock.advance(step_s)
            self._loop.turn(0.005)
        return result

    def waits(self, id, words, step_s=1):
        self.until(lambda: words in self.progress(id).waiting, step_s)

    def outcome(self, id, step_s=0):
        return self.until(lambda: self.attempts[id].outcome, step_s)

    def finish(self, id, code=0, **fields):
        self.engine.end(id, Exited(code, by_itself=True, **fields))
        return self.outcome(id)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    paths = Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache")
    paths.create()
    bench = Bench(paths)
    bench.backend = backend_on(bench.engine)
    for module in ("task_agent.backend.loading", "task_agent.worker.job"):
        monkeypatch.setattr(f"{module}.load_plugin", lambda kind, name: bench.backend)
    bench.start_worker()
    yield bench
    bench.clock.abandon()
