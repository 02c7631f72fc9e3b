"""The dispatcher's implementation of `SourceContext`. The contract documents each method."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.sources.contract import Offer
from task_agent.dispatcher.store import StoreFailed
from task_agent.model.attempt import Outcome, Reason, Stop
from task_agent.model.logs import Part
from task_agent.model.secrets import known_secrets, mask_secrets
from task_agent.model.task import TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append, remove_tree
from task_agent.node.logs.secret_list import add_secrets, read_secrets
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop

Method = TypeVar("Method", bound=Callable[..., Any])


def _on_loop(method: Method) -> Method:
    """Make a method run on the dispatcher's thread, whichever thread calls it."""

    @wraps(method)
    def call(self: "DispatcherContext", *args: Any, **kwargs: Any) -> Any:
        try:
            return self.loop.call(lambda: method(self, *args, **kwargs))
        except OSError as error:
            raise StoreFailed(f"{error.filename}: {error.strerror}") from error

    return cast(Method, call)


class DispatcherContext:
    def __init__(self, paths: Paths, loop: Loop, lifecycle: Lifecycle) -> None:
        self.paths = paths
        self.loop = loop
        self._lifecycle = lifecycle
        self._store = lifecycle.store

    def wake(self) -> None:
        self.loop.soon(lambda: None)

    @_on_loop
    def stored_offers(self, queue: str) -> list[Offer]:
        return [Offer(task, resources.gpus) for task, resources in self._store.heads(queue)]

    @_on_loop
    def stored_spec(self, task: str) -> TaskSpec:
        spec = self._store.spec(task)
        assert spec, "only a task that was submitted here is offered from here"
        return spec

    @_on_loop
    def claimed(self, attempt: str, spec: TaskSpec) -> None:
        folder, queue = AttemptFolder.of(self.paths, attempt), self._store.open_attempts[attempt].queue
        # A cluster gives what the spec asks for, whatever the offer said.
        if queue.max_gpus_per_task and (spec.gpus or 0) > queue.max_gpus_per_task:
            problem = f"it asks for {spec.gpus} GPUs, and its queue gives a task at most {queue.max_gpus_per_task}"
            return self.refused(attempt, spec.name, Outcome(Reason.SETUP_FAILED, problem))
        folder.create()
        add_secrets(folder, known_secrets(spec, queue))
        self._lifecycle.claimed(attempt, spec)

    @_on_loop
    def refused(self, attempt: str, name: str, outcome: Outcome) -> None:
        folder, record = AttemptFolder.of(self.paths, attempt), self._store.open_attempts[attempt]
        folder.path.mkdir(parents=True, exist_ok=True)
        outcome = replace(outcome, message=mask_secrets(outcome.message, read_secrets(folder)))
        append(folder.log(Part.CLOSING), f"task-agent: {outcome.message}\n".encode(errors="replace"))
        remove_tree(folder.private)
        with self._store.transaction():
            self._store.update_task(record.task, name=name)
            self._lifecycle.advance(attempt, replace(record.progress, outcome=outcome, ended_at=time.time()))

    @_on_loop
    def unclaimed(self, attempt: str) -> None:
        folder = AttemptFolder.of(self.paths, attempt)
        with suppress(OSError):  # the lease must end all the same
            remove_tree(folder.path)
            # Nothing ran there. Only empty folders go, since earlier attempts and other tasks may have written here.
            for made in (folder.workspace, folder.path.parent, folder.output, folder.tree):
                made.rmdir()
        self._lifecycle.unclaimed(attempt)

    @_on_loop
    def stop(self, attempt: str, stop: Stop) -> None:
        self._lifecycle.stop(attempt, stop)

    @_on_loop
    def reported(self, attempt: str, outcome: Outcome | None = None) -> None:
        self._lifecycle.reported(attempt, outcome)

    @_on_loop
    def remember(self, key: str, value: Any) -> None:
        self._store.remember(f"source/{key}", value)

    @_on_loop
    def recall(self, key: str) -> Any:
        return self._store.recall(f"source/{key}", object)
