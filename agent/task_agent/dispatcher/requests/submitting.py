"""Handlers of a submit: checking it, receiving its snapshot, and storing its tasks exactly once."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from task_agent.dispatcher.coroutines import Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.requests.common import Caller, Locks, look_up, reply_key
from task_agent.dispatcher.requests.uploads import Upload
from task_agent.dispatcher.scheduling.placement import Placement
from task_agent.dispatcher.store import StoreDamaged, StoreFailed, Submission
from task_agent.dispatcher.sweeps import sweep_size
from task_agent.model.base import Value
from task_agent.model.errors import InvalidSpec, NoSuchTask, TaskAgentError
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.protocol import messages as m
from task_agent.protocol.errors import UploadRequired

ABANDONED_AFTER_S = 300.0  # a client that comes back later just uploads again


class Receipt(Value, frozen=True):
    """What a submit made. It is stored under the request's token, so that a repeat gets the same ids."""

    first_seq: int
    size: int
    notes: tuple[str, ...] = ()


class SubmitHandlers:
    def __init__(self, dispatcher: Dispatcher, janitor: Janitor) -> None:
        self._dispatcher, self._janitor = dispatcher, janitor
        self._store, self._lifecycle = dispatcher.store, dispatcher.lifecycle
        self._on_thread = dispatcher.coroutines.on_thread
        # Both are by the caller's uid and the token. A repeat may arrive while the first request is still at work.
        self._locks = Locks()
        self._idle_uploads: dict[tuple[int, str], Upload] = {}
        dispatcher.loop.every(30, self._drop_abandoned_uploads)

    def submit(self, request: m.Submit, caller: Caller) -> Coroutine[m.Submitted]:
        receipt = yield from self._locks.run((caller.uid, request.token), self._accept_once(request, caller))
        if request.sweep:
            yield from self._write_sweep(receipt)
        seqs = range(receipt.first_seq, receipt.first_seq + receipt.size)
        return m.Submitted(tuple(map(str, seqs)), receipt.notes)

    def upload_chunk(self, request: m.UploadChunk, caller: Caller) -> Coroutine[None]:
        key = caller.uid, request.token
        return self._locks.run(key, self._receive_chunk(key, request.chunk))

    def _accept_once(self, request: m.Submit, caller: Caller) -> Coroutine[Receipt]:
        if receipt := self._store.recall(reply_key(request.token), Receipt):
            return receipt
        # All that can be refused is refused before a large snapshot is asked for.
        placement = self._choose_queue(request)
        sweep_size(request.sweep)
        after = yield from look_up(self._store, request.after)
        if request.spec.host_paths:  # one may be on a file server that hangs
            yield from self._on_thread(partial(_check_readable, request.spec.host_paths))
        if isinstance(request.spec.code, Snapshot):
            yield from self._receive_snapshot((caller.uid, request.token), request, request.spec.code)
        with self._store.transaction():
            receipt = self._add_tasks(request, caller, placement, [row.id for row in after])
            self._store.remember(reply_key(request.token), receipt)
        return receipt

    def _choose_queue(self, request: m.Submit) -> Placement:
        """Return the placement of the queue that takes the task. Raises InvalidSpec if none does."""
        placements, local = self._dispatcher.queues.placements, self._dispatcher.queues.local_names()
        name = request.queue or (local[0] if len(local) == 1 else "default")
        if name not in local:
            problem = f"there is no queue {name!r}"
            if name in placements:
                problem = f"the queue {name!r} takes its tasks from {placements[name].queue.source}"
            choices = f"choose one with --queue: {', '.join(local)}" if local else "no queue here is local"
            hint = f"{choices}; a new file in {self._dispatcher.paths.config}/queues.d needs `task-agent reload`"
            raise InvalidSpec(problem, hint)
        placements[name].demand("", request.spec.gpus)  # raises if the queue cannot give that many
        return placements[name]

    def _receive_snapshot(self, key: tuple[int, str], request: m.Submit, snapshot: Snapshot) -> Coroutine[None]:
        self._janitor.protect_snapshot(snapshot.store)
        upload = self._idle_uploads.pop(key, None) or Upload(self._dispatcher.paths, request.pack_sizes)
        yield from self._work_on(key, upload, partial(upload.finish, snapshot, request.base, request.chunks))

    def _receive_chunk(self, key: tuple[int, str], chunk: m.PackChunk) -> Coroutine[None]:
        upload = self._idle_uploads.pop(key, None)
        if upload is None:
            raise UploadRequired("the daemon has restarted, or has given up on the upload")
        yield from self._work_on(key, upload, partial(upload.write, chunk))
        self._keep(key, upload)

    def _work_on(self, key: tuple[int, str], upload: Upload, work: Callable[[], None]) -> Coroutine[None]:
        """Run a method of the upload on a thread. If it fails, free the upload at once: the disk may be full."""
        try:
            yield from self._on_thread(work)
        except UploadRequired:
            self._keep(key, upload)
            raise
        except Exception:
            yield from self._on_thread(upload.close)
            raise

    def _keep(self, key: tuple[int, str], upload: Upload) -> None:
        upload.last_used = self._dispatcher.clock.uptime()
        self._idle_uploads[key] = upload

    def _drop_abandoned_uploads(self) -> None:
        for key, upload in list(self._idle_uploads.items()):
            if self._dispatcher.clock.uptime() - upload.last_used > ABANDONED_AFTER_S:
                del self._idle_uploads[key]
                self._dispatcher.coroutines.start(self._on_thread(upload.close))

    def _add_tasks(self, request: m.Submit, caller: Caller, placement: Placement, after: list[str]) -> Receipt:
        if removed := set(after).difference(self._store.existing(after)):
            raise NoSuchTask(f"task {removed.pop()} has just been removed", "leave it out of --after")
        queue, now = placement.queue, self._dispatcher.clock.wall()
        submission = Submission(queue.source, queue.name, now, caller.uid, request.project, request.real_paths)
        notices = self._gpu_notices(placement, request.spec)
        if request.sweep:
            sweep = self._lifecycle.accept_sweep(request.spec, request.sweep, submission, after)
            return Receipt(sweep.first_seq, sweep.size, notices)
        [id] = self._lifecycle.submit([request.spec], submission, after)
        return Receipt(int(id), 1, notices)

    def _gpu_notices(self, placement: Placement, spec: TaskSpec) -> tuple[str, ...]:
        """Return a warning if the task gets no GPU on a machine that has some, and did not say that it wants none."""
        inventory = self._dispatcher.gpus.inventory
        gives_none = placement.groups and not placement.cluster and not any(group.gpus for group in placement.groups)
        if not (gives_none and spec.gpus is None and inventory.gpus):
            return ()
        if placement.queue.gpu_groups == "auto":
            fix = inventory.restricted
        else:
            fix = "`gpu_groups = auto` in the queue's file gives it them, and `--gpus 0` says that you want none"
        return (f'the queue "{placement.queue.name}" gives its tasks no GPU, though this machine has some; {fix}',)

    def _write_sweep(self, receipt: Receipt) -> Coroutine[None]:
        """Write a row for each of the sweep's tasks. If this is cut short, the dispatcher writes the rest later."""
        try:
            for sweep in self._store.unwritten_sweeps():
                if sweep.first_seq == receipt.first_seq:
                    yield from self._lifecycle.write_sweep(sweep)
        except StoreDamaged:
            raise
        except StoreFailed as error:
            ids = f"{receipt.first_seq} to {receipt.first_seq + receipt.size - 1}"
            problem = f"the sweep was accepted as tasks {ids}, but not all of them are listed yet: {error.message}"
            raise TaskAgentError(problem, "do not submit it again; the rest appear once there is room") from error


def _check_readable(paths: Sequence[str]) -> None:
    for path in paths:
        if not os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0)):
            hint = "move it to a folder that the daemon's user may enter and read, or give that user access"
            raise InvalidSpec(f"the daemon cannot reach {path}", hint)
