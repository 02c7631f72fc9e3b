"""This machine's workers on the server's Workers & Queues page."""

import logging
import socket
import threading
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.source.api import InternalError, Rejected, backoff_s
from task_agent.clearml.source.poller import ServerPoller
from task_agent.clearml.source.statistics import LoadSampler
from task_agent.dispatcher.sources.contract import WorkerInfo
from task_agent.model.attempt import Attempt, Gpu
from task_agent.model.errors import TaskAgentError

REPORT_S = 30.0
log = logging.getLogger(__name__)


def worker_id(options: ClearmlOptions, worker: str) -> str:
    return options.worker_id or f"{options.worker_name or socket.gethostname()}:{worker}"


def worker_id_for(attempt: Attempt, options: ClearmlOptions, in_use: Collection[str]) -> str:
    """The server shows one task for each id, so tasks that share a worker need one each."""
    if attempt.spec and (known := attempt.spec.environment.get("CLEARML_WORKER_ID")):
        return known
    base = worker_id(options, attempt.worker)
    if options.services:
        return f"{base}:service:{attempt.task}"
    slots = (base, *(f"{base}:slot{number}" for number in range(2, len(in_use) + 2)))
    return next(slot for slot in slots if slot not in in_use)


class _WorkerState(NamedTuple):
    gpus: tuple[Gpu, ...]
    tags: tuple[str, ...]
    disk_path: str
    queues: tuple[str, ...]
    queue: str | None = None
    task: str | None = None


class WorkerReporter:
    """Reports each worker when it changes, and every half minute. A report registers a worker that is unknown."""

    def __init__(self, poller: ServerPoller) -> None:
        self._poller = poller
        self._workers: Sequence[WorkerInfo] = ()
        self._sent: dict[str, _WorkerState | None] = {}
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._main, name="clearml workers", daemon=True)
        self._thread.start()

    def show(self, workers: Sequence[WorkerInfo]) -> None:
        self._workers = workers
        self._wake.set()

    def withdraw(self, wait_s: float) -> None:
        """Once the link is closed."""
        self._wake.set()
        self._thread.join(wait_s)

    def _main(self) -> None:
        sampler, due_at, failures = LoadSampler(), 0.0, 0
        while not (self._poller.closed and (not self._sent or failures)):
            self._wake.wait(1)  # the link finds the ids of its queues by itself
            self._wake.clear()
            try:
                if time.monotonic() >= due_at:
                    sampler.sample()
                    self._sent, due_at = dict.fromkeys(self._sent), time.monotonic() + REPORT_S
                self._report(sampler)
                failures = 0
            except Exception as error:
                if not failures and not isinstance(error, TaskAgentError):  # the link tells of outages
                    log.exception("workers cannot be reported")
                failures += 1
                self._poller.wait_for_recovery(backoff_s(failures))

    def _report(self, sampler: LoadSampler) -> None:
        api, wanted = self._poller.api, {} if self._poller.closed else self._entries()
        for worker in self._sent.keys() - wanted.keys():
            api.call("workers.unregister", worker=worker)
            del self._sent[worker]
        for worker, entry in wanted.items():
            if (sent := self._sent.setdefault(worker, None)) == entry:
                continue
            report = {
                "worker": worker,
                "timestamp": int(time.time() * 1000),
                "queues": entry.queues,
                "tags": entry.tags,
            }
            report |= {key: value for key, value in (("queue", entry.queue), ("task", entry.task)) if value}
            if sent is None:
                report["machine_stats"] = sampler.statistics(entry.gpus, entry.disk_path)
            try:
                api.call("workers.status_report", **report)
            except (Rejected, InternalError) as refusal:  # its task was just deleted, or its document is damaged
                about = f"task {entry.task}: " if entry.task else ""
                log.info("%sthe ClearML server refused the report of worker %s: %s", about, worker, refusal.message)
            self._sent[worker] = entry

    def _entries(self) -> dict[str, _WorkerState]:
        served, queues = self._poller.served, self._poller.queues
        entries: dict[str, _WorkerState] = {}
        for worker in self._workers:
            for name in worker.queues:
                if name in served and name in queues:
                    options = served[name]
                    id = worker_id(options, worker.name)
                    ids = dict.fromkeys([*(entries[id].queues if id in entries else ()), queues[name].id])
                    entries[id] = _WorkerState(worker.gpus, options.worker_tags, options.disk_path, tuple(ids))
        for watch in self._poller.watches:
            attempt, options, id = watch.attempt, watch.options, watch.worker
            if attempt.spec and attempt.holds_gpus and not watch.read_only:
                queue = queues[attempt.queue.name].id if attempt.queue.name in queues else None
                known = entries[id].queues if id in entries else (queue,) if queue else ()
                entries[id] = _WorkerState(
                    attempt.gpus, options.worker_tags, options.disk_path, known, queue, attempt.task
                )
        return entries
