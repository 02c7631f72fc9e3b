"""From a request to the tasks that it stands for, or to a refusal."""

import os
from collections.abc import Sequence
from functools import partial

from task_agent.code.snapshot_store import receive_snapshot
from task_agent.dispatcher.coroutines import Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.requests.bulk import look_up
from task_agent.dispatcher.requests.sweeps import sweep_size
from task_agent.dispatcher.scheduling.placement import Placement
from task_agent.dispatcher.store import StoreDamaged, StoreFailed, Submission
from task_agent.model.base import Value
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.protocol.messages import Submit, Submitted


class Receipt(Value, frozen=True):
    """Remembered by the request's token: a client that lost its reply sends it again, and must get the same ids."""

    first_seq: int
    size: int
    notes: tuple[str, ...] = ()


def submit(dispatcher: Dispatcher, janitor: Janitor, request: Submit, owner: int) -> Coroutine[Submitted]:
    store, key = dispatcher.store, f"request/{request.token}"
    if not (receipt := store.recall(key, Receipt)):
        placement = _placement_for(dispatcher, request)
        sweep_size(request.sweep)
        after = yield from look_up(store, request.after)
        if not (yield from _receive_files(dispatcher, janitor, request)):
            return Submitted(())
        with store.transaction():
            # The same request may have come again, and overtaken this one.
            receipt = store.recall(key, Receipt) or _accept(
                dispatcher, request, placement, [row.id for row in after], owner
            )
            store.remember(key, receipt)
    if request.sweep:
        yield from _write_sweep(dispatcher, receipt)
    return Submitted(tuple(map(str, range(receipt.first_seq, receipt.first_seq + receipt.size))), receipt.notes)


def _placement_for(dispatcher: Dispatcher, request: Submit) -> Placement:
    """That of the queue that takes it. Raises InvalidSpec if none does."""
    open_to_us = [
        name for name, each in dispatcher.queues.placements.items() if dispatcher.sources.takes_submissions(each.queue)
    ]
    name = request.queue or (open_to_us[0] if len(open_to_us) == 1 else "default")
    if name not in open_to_us:
        problem = f"there is no queue {name!r}"
        if placement := dispatcher.queues.placements.get(name):
            problem = f"the queue {name!r} takes its tasks from {placement.queue.source}"
        choices = f"choose one with --queue: {', '.join(open_to_us)}" if open_to_us else "no queue here is local"
        raise InvalidSpec(
            problem, f"{choices}; a new file in {dispatcher.paths.config}/queues.d needs `task-agent reload`"
        )
    placement = dispatcher.queues.placements[name]
    placement.demand("", request.spec.gpus)
    return placement


def _receive_files(dispatcher: Dispatcher, janitor: Janitor, request: Submit) -> Coroutine[bool]:
    """Returns False if the snapshot counts on objects that the daemon lacks."""
    spec = request.spec
    if paths := spec.host_paths:  # one may be on a server that hangs
        yield from dispatcher.coroutines.on_thread(partial(_check_reachable, paths))
    if not isinstance(spec.code, Snapshot):
        return True
    janitor.protect_snapshot(spec.code.store)
    receive = partial(receive_snapshot, dispatcher.paths, spec.code, request.packs, request.builds_on)
    return (yield from dispatcher.coroutines.on_thread(receive)) if request.packs else receive()


def _check_reachable(paths: Sequence[str]) -> None:
    for path in paths:
        if not os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0)):
            hint = "move it to a folder that the daemon's user may enter and read, or give that user access"
            raise InvalidSpec(f"the daemon cannot reach {path}", hint)


def _accept(dispatcher: Dispatcher, request: Submit, placement: Placement, after: list[str], owner: int) -> Receipt:
    lifecycle, queue = dispatcher.lifecycle, placement.queue
    if removed := set(after).difference(lifecycle.store.existing(after)):
        raise InvalidSpec(f"task {removed.pop()} has just been removed", "leave it out of --after")
    submission = Submission(queue.source, queue.name, dispatcher.clock.wall(), owner, request.project, request.paths)
    notes = _notes(dispatcher, placement, request.spec)
    if request.sweep:
        sweep = lifecycle.accept_sweep(request.spec, request.sweep, submission, after)
        return Receipt(sweep.first_seq, sweep.size, notes)
    [id] = lifecycle.submit([request.spec], submission, after)
    return Receipt(int(id), 1, notes)


def _notes(dispatcher: Dispatcher, placement: Placement, spec: TaskSpec) -> tuple[str, ...]:
    gives_none = placement.groups and not placement.cluster and not any(group.gpus for group in placement.groups)
    if not (gives_none and spec.gpus is None and dispatcher.gpus.inventory.gpus):
        return ()
    if placement.queue.gpu_groups == "auto":
        fix = dispatcher.gpus.inventory.restricted
    else:
        fix = "`gpu_groups = auto` in the queue's file gives it them, and `--gpus 0` says that you want none"
    return (f'the queue "{placement.queue.name}" gives its tasks no GPU, though this machine has some; {fix}',)


def _write_sweep(dispatcher: Dispatcher, receipt: Receipt) -> Coroutine[None]:
    """Ends once each of its tasks has a row. If this job dies, the dispatcher writes the rest by itself."""
    try:
        for sweep in dispatcher.store.unwritten_sweeps():
            if sweep.first_seq == receipt.first_seq:
                yield from dispatcher.lifecycle.write_sweep(sweep)
    except StoreDamaged:
        raise
    except StoreFailed as error:
        ids = f"{receipt.first_seq} to {receipt.first_seq + receipt.size - 1}"
        problem = f"the sweep was accepted as tasks {ids}, but not all of them are listed yet: {error.message}"
        raise TaskAgentError(problem, "do not submit it again; the rest appear once there is room") from error
