"""Which task starts next, and on which GPUs: a pure function of what waits and what is leased."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from task_agent.model.attempt import Gpu


@dataclass(frozen=True)
class Group:
    """GPUs that one worker serves. A CPU worker and a cluster's worker have none."""

    worker: str
    gpus: tuple[Gpu, ...] = ()
    capacity: int = 0  # without GPUs: attempts at once, over all its queues

    @classmethod
    def of(cls, gpus: Iterable[Gpu]) -> "Group":
        ordered = sorted(set(gpus), key=lambda gpu: (len(gpu.id.partition(":")[0]), gpu.id))
        return cls("gpu" + ",".join(gpu.id for gpu in ordered), tuple(ordered))


@dataclass(frozen=True)
class Lease:
    """What a live attempt holds. `slots` is its queue's limit of attempts on one group."""

    queue: str
    worker: str
    gpus: tuple[Gpu, ...]
    slots: int


@dataclass(frozen=True)
class Demand:
    """The task at a queue's head, and where it may run: on one of `groups`, or on `fewest` to `most` of `pool`."""

    queue: str
    task: str
    priority: int = 0
    turn: int = 0  # when a task like it last started; among equal priorities, the lowest goes first
    slots: int = 1
    groups: tuple[Group, ...] = ()
    pool: tuple[Gpu, ...] = ()
    fewest: int = 0
    most: int = 0
    awaited_workers: tuple[str, ...] = ()  # these cannot take it yet, but their GPUs are held back for it


def overlap(some: Iterable[Gpu], others: Sequence[Gpu]) -> bool:
    """Return whether any of `some` shares hardware with any of `others`."""
    return any(_contains(a, b) or _contains(b, a) for a in some for b in others)


def _contains(gpu: Gpu, part: Gpu) -> bool:
    """Return whether `part` is this GPU or one of its MIG instances."""
    # One that was declared by UUID gets its index only once the driver is up.
    return f"{part.id}:".startswith(f"{gpu.id}:") or bool(gpu.uuid and part.uuid.startswith(gpu.uuid))


def schedule(
    demands: Sequence[Demand], leases: Sequence[Lease], unusable: Sequence[Gpu] = ()
) -> tuple[Demand, Group] | None:
    """Return the demand to start next and its group, or None if nothing fits. `unusable` GPUs are left alone.

    A demand that must wait holds back the GPUs that it is nearest to having from all who come after it. Without that,
    single-GPU tasks would take each GPU as it came free, and a pair would never start.
    """
    held_back: list[Gpu] = []
    for demand in sorted(demands, key=lambda demand: (-demand.priority, demand.turn)):
        groups = list(_candidate_groups(demand, leases, [*unusable, *held_back]))
        groups.sort(key=lambda group: (-len(group.gpus) if demand.pool else 0, len(_competing_leases(group, leases))))
        for group in groups:
            if group.worker not in demand.awaited_workers and _fits(demand, group, leases):
                return demand, group
        if groups:
            held_back += min(groups, key=lambda group: len(_competing_leases(group, leases))).gpus
    return None


def _candidate_groups(demand: Demand, leases: Sequence[Lease], excluded: Sequence[Gpu]) -> Iterator[Group]:
    yield from (group for group in demand.groups if not overlap(group.gpus, excluded))
    pool = [gpu for gpu in demand.pool if not overlap([gpu], excluded)]
    if not pool or len(pool) < demand.fewest:
        return
    leased = [gpu for lease in leases for gpu in lease.gpus]
    free = [gpu for gpu in pool if not overlap([gpu], leased)]
    nearest = free + [gpu for gpu in pool if gpu not in free]
    yield Group.of(nearest[: max(demand.fewest, min(len(free), demand.most))])
    for lease in leases:  # a group in use may have a slot left
        if demand.fewest <= len(lease.gpus) <= demand.most and set(lease.gpus) <= set(pool):
            yield Group.of(lease.gpus)


def _competing_leases(group: Group, leases: Sequence[Lease]) -> list[Lease]:
    return [lease for lease in leases if lease.worker == group.worker or overlap(lease.gpus, group.gpus)]


def _fits(demand: Demand, group: Group, leases: Sequence[Lease]) -> bool:
    others = _competing_leases(group, leases)
    if not group.gpus:
        return len(others) < group.capacity and sum(lease.queue == demand.queue for lease in others) < demand.slots
    # GPUs are shared only within one group, and only as far as every queue that is on it allows.
    return all(lease.worker == group.worker and len(others) < min(lease.slots, demand.slots) for lease in others)
