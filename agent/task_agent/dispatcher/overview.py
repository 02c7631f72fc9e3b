"""What the daemon as a whole is doing, and why a task waits."""

import os

from task_agent import __version__
from task_agent.dispatcher.core import Dispatcher
from task_agent.dispatcher.scheduler import overlap
from task_agent.dispatcher.store import TaskRow
from task_agent.model.errors import InvalidSpec
from task_agent.model.views import GpuView, ProcessView, QueueView, Status, WorkerView


def status(dispatcher: Dispatcher) -> Status:
    live, queued = dispatcher.ledger.live(), dispatcher.store.queued_counts()
    foreign = dispatcher.gpu_problems()
    queues = []
    for name, placement in dispatcher.placements.items():
        queue, source = placement.queue, dispatcher.sources.get(placement.queue.source)
        depth = queued.pop(name, 0) + (source.depth(name) if source else 0)
        running = sum(attempt.queue.name == name for attempt in live)
        problem = dispatcher.queue_problem(name)
        queues.append(
            QueueView(name, queue.source, queue.backend, queue.priority, queue.slots, depth, running, problem)
        )
    problems = [
        dispatcher.config.problem,
        dispatcher.machine.restricted,
        "" if dispatcher.draining else dispatcher.hold_up(),
        *(f'the removed queue "{name}" still has {count} queued' for name, count in queued.items()),
    ]
    return Status(
        version=__version__,
        supervisor=ProcessView(os.getppid()),
        dispatcher=ProcessView(os.getpid()),
        draining=dispatcher.draining,
        problems=tuple(filter(None, problems)),
        workers=tuple(
            WorkerView(
                name=worker.name,
                pid=worker.pid if worker.alive() else None,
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
                tasks=tuple(attempt.task for attempt in live if overlap([gpu], attempt.gpus)),
                problem=foreign.get(gpu.id, ""),
            )
            for gpu in dispatcher.machine.gpus
        ),
        profiles=tuple(dispatcher.config.profiles),
        unreported=len(dispatcher.store.open_attempts) - len(live),
    )


def why_queued(dispatcher: Dispatcher, row: TaskRow) -> str:
    placement = dispatcher.placements.get(row.queue)
    if placement and placement.queue.source != row.source:
        return f'the queue "{row.queue}" now takes its tasks from {placement.queue.source}'
    if (problem := dispatcher.hold_up() or dispatcher.queue_problem(row.queue)) or not placement:
        return problem
    try:
        demand = placement.demand(row.id, None if row.gpus < 0 else row.gpus)
    except InvalidSpec as error:
        return error.message
    gpus = [*demand.pool, *(gpu for group in demand.groups for gpu in group.gpus)]
    workers = {group.worker for group in demand.groups}
    holders = [each.task for each in dispatcher.ledger.live() if each.worker in workers or overlap(each.gpus, gpus)]
    reasons = [f"GPU {id}: {why}" for id, why in dispatcher.gpu_problems().items() if id in {g.id for g in gpus}]
    if holders:
        more = f" and {len(holders) - 8} more" if len(holders) > 8 else ""
        reasons.insert(0, f"its {'GPUs are' if gpus else 'slots are'} in use by task {', '.join(holders[:8])}{more}")
    return "; ".join(reasons) or "its GPUs are held for a task that is ahead of it"
