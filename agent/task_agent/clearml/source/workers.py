"""Showing this machine's workers on the server's Workers & Queues page."""

import logging
import socket
import threading
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.source.api import InternalError, Json, Rejected, server_backoff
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
    """Return the worker id for an attempt. The server shows one task for each id, so each slot needs its own."""
    if attempt.spec and (known := attempt.spec.environment.get("CLEARML_WORKER_ID")):
        return known
    base = worker_id(options, attempt.worker)
    if options.services:
        return f"{base}:service:{attempt.task}"
    slots = (base, *(f"{base}:slot{number}" for number in range(2, len(in_use) + 2)))
    return next(slot for slot in slots if slot not in in_use)


class _WorkerState(NamedTuple):
    gpus: tuple[Gpu, ...]
    options: ClearmlOptions
    queues: tuple[str, ...]
    queue: str | None = None
    task: str | None = None


class WorkerReporter:
    """Reports each worker when it changes, and every half minute. A report registers a worker that is unknown."""

    def __init__(self, poller: ServerPoller) -> None:
        self._poller = poller
        self._workers: Sequence[WorkerInfo] = ()
        self._sent: dict[str, _WorkerState | None] = {}  # None: a report with statistics is due
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._main, name="clearml workers", daemon=True)
        self._thread.start()

    def show(self, workers: Sequence[WorkerInfo]) -> None:
        self._workers = workers
        self._wake.set()

    def withdraw(self, wait_s: float) -> None:
        """Wait for the workers to be unregistered. The poller must be closed first."""
        self._wake.set()
        self._thread.join(wait_s)

    def _main(self) -> None:
        sampler, due_at, backoff = LoadSampler(), 0.0, server_backoff(first_s=0.2)
        while not (self._poller.closed and (not self._sent or backoff.failures)):
            self._wake.wait(1)  # nothing wakes us when the poller finds the id of a queue
            self._wake.clear()
            try:
                if time.monotonic() >= due_at:
                    sampler.sample()
                    self._sent, due_at = dict.fromkeys(self._sent), time.monotonic() + REPORT_S
                self._report(sampler)
                backoff.reset()
            except Exception as error:
                if not backoff.failures and not isinstance(error, TaskAgentError):  # the poller logs outages
                    log.exception("workers cannot be reported")
                self._poller.wait_for_recovery(backoff.next_s())

    def _report(self, sampler: LoadSampler) -> None:
        api, wanted = self._poller.api, {} if self._poller.closed else self._entries()
        for worker in self._sent.keys() - wanted.keys():
            api.call("workers.unregister", worker=worker)
            del self._sent[worker]
        for worker, entry in wanted.items():
            sent = self._sent.setdefault(worker, None)  # so that it is unregistered even if the reply is lost
            if sent == entry:
                continue
            report: Json = {"worker": worker, "queues": entry.queues, "tags": entry.options.worker_tags}
            report["timestamp"] = int(time.time() * 1000)
            report |= {key: value for key, value in (("queue", entry.queue), ("task", entry.task)) if value}
            if sent is None:
                report["machine_stats"] = sampler.statistics(entry.gpus, entry.options.disk_path)
            try:
                api.call("workers.status_report", **report)
            except (Rejected, InternalError) as refusal:  # its task was just deleted, or its document is damaged
                about = f"task {entry.task}: " if entry.task else ""
                log.info("%sthe ClearML server refused the report of worker %s: %s", about, worker, refusal.message)
            self._sent[worker] = entry

    def _entries(self) -> dict[str, _WorkerState]:
        """Return what the server should show now, by worker id."""
        served, queues = self._poller.served, self._poller.queues
        entries: dict[str, _WorkerState] = {}
        for worker in self._workers:
            for name in worker.queues:
                if name in served and name in queues:
                    options = served[name]
                    id = worker_id(options, worker.name)
                    ids = dict.fromkeys([*(entries[id].queues if id in entries else ()), queues[name].id])
                    entries[id] = _WorkerState(worker.gpus, options, tuple(ids))
        for watch in self._poller.watches:
            attempt, options, id = watch.attempt, watch.options, watch.worker
            if attempt.spec and attempt.holds_gpus and not watch.read_only:
                queue = queues[attempt.queue.name].id if attempt.queue.name in queues else None
                known = entries[id].queues if id in entries else (queue,) if queue else ()
                entries[id] = _WorkerState(attempt.gpus, options, known, queue, attempt.task)
        return entries
