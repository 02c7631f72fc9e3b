"""Describing what the daemon as a whole is doing, and why a task is waiting."""

import os

from task_agent import __version__
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.recovery.reports import recovery_reports
from task_agent.dispatcher.scheduling.scheduler import overlap
from task_agent.dispatcher.store import TaskRow
from task_agent.model.attempt import Attempt
from task_agent.model.errors import InvalidSpec
from task_agent.model.units import format_list
from task_agent.model.views import DaemonStatus, GpuView, ProcessView, QueueView, WorkerView
from task_agent.protocol.restarts import crash_loop


def daemon_status(dispatcher: Dispatcher) -> DaemonStatus:
    live, leases = dispatcher.store.live_attempts(), dispatcher.store.leases()
    queued = dispatcher.store.queued_counts()
    gpu_problems = dispatcher.gpus.problems()
    queues = []
    for name, placement in dispatcher.queues.placements.items():
        queue = placement.queue
        depth = queued.pop(name, 0) + dispatcher.sources.depth(queue)
        running = sum(attempt.queue.name == name for attempt in live)
        problem = dispatcher.queues.problem(name) or ""
        queues.append(
            QueueView(name, queue.source, queue.backend, queue.priority, queue.slots, depth, running, problem)
        )
    recoveries = recovery_reports(dispatcher.paths)
    problems = [
        dispatcher.config.problem,
        dispatcher.gpus.inventory.restricted,
        dispatcher.gate.disk_problem(),
        crash_loop(dispatcher.paths, "dispatcher", dispatcher.clock.uptime()),
        *map(dispatcher.workers.process_problem, dispatcher.workers.by_name),
        *(report.text for report in recoveries if report.lost_something),
        *(f'the removed queue "{name}" still has {count} queued' for name, count in queued.items()),
    ]
    return DaemonStatus(
        version=__version__,
        supervisor=ProcessView(os.getppid()),
        dispatcher=ProcessView(os.getpid()),
        draining=dispatcher.gate.draining,
        problems=tuple(filter(None, problems)),
        workers=tuple(
            WorkerView(
                name=worker.name,
                pid=worker.pid if worker.is_alive() else None,
                gpus=tuple(gpu.id for gpu in worker.gpus),
                tasks=tuple(attempt.task for attempt in live if attempt.worker == worker.name),
                queues=tuple(worker.queues),
            )
            for worker in dispatcher.workers.by_name.values()
        ),
        queues=tuple(queues),
        gpus=tuple(
            GpuView(
                id=gpu.id,
                uuid=gpu.uuid,
                name=gpu.name,
                tasks=tuple(attempt.task for attempt in leases if overlap([gpu], attempt.gpus)),
                problem=gpu_problems.get(gpu.id, ""),
            )
            for gpu in dispatcher.gpus.inventory.gpus
        ),
        profiles=tuple(dispatcher.config.profiles),
        unreported=len(dispatcher.store.open_attempts) - len(live),
        notices=(*dispatcher.queues.notices, *(report.text for report in recoveries if not report.lost_something)),
    )


def why_queued(dispatcher: Dispatcher, row: TaskRow) -> str:
    """Return why a queued task whose dependencies have completed has not started."""
    placement = dispatcher.queues.placements.get(row.queue)
    if placement and placement.queue.source != row.source:
        return f'the queue "{row.queue}" now takes its tasks from {placement.queue.source}'
    problem = dispatcher.gate.blocked_reason() or dispatcher.queues.problem(row.queue)
    if problem or not placement:
        return problem or ""
    try:
        demand = placement.demand(row.id, row.resources.gpus)
    except InvalidSpec as error:
        return error.message
    gpus = [*demand.pool, *(gpu for group in demand.groups for gpu in group.gpus)]
    workers = {group.worker for group in demand.groups}
    holders = [each.task for each in dispatcher.store.leases() if each.worker in workers or overlap(each.gpus, gpus)]
    reasons = [f"GPU {id}: {why}" for id, why in dispatcher.gpus.problems().items() if id in {g.id for g in gpus}]
    if holders:
        reasons.insert(0, f"its {'GPUs are' if gpus else 'slots are'} in use by task {format_list(holders)}")
    reasons += filter(None, map(dispatcher.workers.process_problem, sorted(workers)))
    return "; ".join(reasons) or "its GPUs are held for a task that is ahead of it"


def why_stalled(dispatcher: Dispatcher, attempt: Attempt) -> str | None:
    """Return what holds up a live attempt that its worker cannot report: the worker's own failure, or the store's."""
    worker = dispatcher.workers.by_name.get(attempt.worker)
    if worker and (worker.is_silent or not worker.is_alive()):
        return dispatcher.workers.process_problem(worker.name)
    return dispatcher.recovery.problem or dispatcher.store.db.write_failure
