"""The task state machine, driven at random against a real database."""

import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec.structs import replace

from task_agent.dispatcher.lifecycle import MAX_REQUEUES, Lifecycle
from task_agent.dispatcher.scheduling.scheduler import Group
from task_agent.dispatcher.store import Store, Submission
from task_agent.model.attempt import Handle, Outcome, Reason, State
from task_agent.model.errors import Conflict
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command, TaskSpec
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol import messages as m

QUEUE = QueueSettings(name="q", on_interrupt="requeue", retries=1)
SPEC = TaskSpec("t", Command("program", ("true",)))
ENDS = st.sampled_from([Reason.SUCCESS, Reason.EXIT_CODE, Reason.INTERRUPTED])


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.store = None
        self.restart()
        self.accepted, self.ended, self.aborted, self.runs = [], {}, set(), {}

    def teardown(self):
        self.store.close()
        self.folder.cleanup()

    @rule()
    def restart(self):
        paths = Paths(*(Path(self.folder.name, name) for name in ("config", "state", "cache")))
        paths.create()
        if self.store:
            self.store.close()
        self.store = Store(paths)
        self.lifecycle = Lifecycle(self.store, paths, Clock())

    def needs(self, task):
        return self.store.named(self.store.dependencies.of(self.store.task(task).batch))

    @rule(data=st.data(), count=st.integers(1, 2))
    def submit(self, data, count):
        after = data.draw(st.lists(st.sampled_from(self.accepted), max_size=2)) if self.accepted else []
        self.accepted += self.lifecycle.submit([SPEC] * count, Submission("local", "q", 0), after)

    @precondition(lambda self: self.store.heads("q"))
    @rule()
    def claim(self):
        [(task, _)] = self.store.heads("q")
        assert task not in self.aborted
        assert all(needed.state is State.COMPLETED for needed in self.needs(task))
        self.lifecycle.claimed(self.lifecycle.lease(task, QUEUE, Group("cpu")).id, SPEC)

    @precondition(lambda self: self.store.live_attempts())
    @rule(data=st.data(), reason=ENDS, started=st.booleans())
    def end(self, data, reason, started):
        attempt = data.draw(st.sampled_from(self.store.live_attempts()))
        started |= reason is not Reason.INTERRUPTED
        self.runs[attempt.task] = self.runs.get(attempt.task, 0) + started
        handle = Handle("venv", attempt.id) if started else None
        self.lifecycle.advance(
            attempt.id, replace(attempt.progress, handle=handle, outcome=Outcome(reason), ended_at=1.0)
        )
        self.lifecycle.advance(attempt.id, attempt.progress)  # a stale report changes nothing
        if not started and attempt.task not in self.aborted:
            assert self.store.task(attempt.task).state in (State.QUEUED, State.FAILED)
        self.lifecycle.reported(attempt.id)

    @precondition(lambda self: self.accepted)
    @rule(data=st.data(), verb=st.sampled_from(["abort", "retry", "remove"]))
    def command(self, data, verb):
        task = data.draw(st.sampled_from(self.accepted))
        with suppress(Conflict):
            getattr(self.lifecycle, verb)(task if verb == "retry" else [task])
            if verb == "abort":
                self.aborted.add(task)
            else:
                self.aborted.discard(task)
                self.ended.pop(task, None)
                self.runs.pop(task, None)
            if verb == "remove":
                self.accepted.remove(task)

    @invariant()
    def every_task_is_accounted_for(self):
        live = [attempt.task for attempt in self.store.live_attempts()]
        for task in self.accepted:
            row = self.store.task(task)
            assert live.count(task) == (row.state in (State.PREPARING, State.RUNNING))
            assert self.runs.get(task, 0) <= 1 + QUEUE.retries + MAX_REQUEUES
            if row.state.ended or task in self.ended:
                assert self.ended.setdefault(task, row.outcome) == row.outcome
                assert row.outcome.state is row.state
            if row.state is State.QUEUED:
                needed = [each.state for each in self.needs(task)]
                assert not {State.FAILED, State.STOPPED} & set(needed), "it would wait for ever"
                assert row.blocked == any(state is not State.COMPLETED for state in needed)


TestLifecycle = Machine.TestCase
TestLifecycle.settings = settings(max_examples=60, stateful_step_count=60)


def test_a_task_that_is_requeued_waits_for_a_dependency_that_is_running_again(rig):
    rig.configure(default="slots = 2\nretries = 1")
    first = rig.start().run()
    second = rig.submit(after=[first])
    rig.call(m.Retry(first, "token"))
    rig.end(second, Reason.EXIT_CODE)
    assert (rig.show(second).waiting, rig.launched) == ("it comes after task 1", ["1.1", "2.1", "1.2"])
    rig.end(first)
    assert rig.launched[3:] == ["2.2"]
