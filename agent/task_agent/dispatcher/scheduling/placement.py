"""Where each queue's tasks may run, given its settings and the GPUs that are there."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from task_agent.dispatcher.scheduling.scheduler import Demand, Group
from task_agent.model.attempt import Gpu
from task_agent.model.errors import InvalidConfig, InvalidSpec
from task_agent.model.settings import QueueSettings
from task_agent.plugins import load_plugin


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    offered: tuple[Gpu, ...] = ()  # those that `auto` and `gpus_per_task` take
    no_gpus: str = ""  # why there are none
    expects_gpus: bool = False  # there is a card without a working driver, so this is no CPU machine
    restricted: str = ""  # why some are not offered

    def find(self, name: str) -> Gpu | None:
        """By index or UUID, or as with CUDA by the beginning of a UUID."""
        name = name.strip()
        found = [gpu for gpu in self.gpus if name == gpu.id or (len(name) > 4 and gpu.uuid.startswith(name))]
        return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class Placement:
    queue: QueueSettings
    groups: tuple[Group, ...] = ()  # each has a worker all the time
    pool: tuple[Gpu, ...] = ()  # groups of these get one on demand
    cpu: Group | None = None  # for `--gpus 0` on an auto queue
    cluster: bool = False
    problem: str = ""  # why it has nowhere to run

    @property
    def pool_name(self) -> str:
        """Stands for the pool among a source's workers: its groups exist only on demand."""
        ids = [gpu.id for gpu in self.pool]
        is_span = len(ids) > 2 and ids[0].isdecimal() and ids == [str(int(ids[0]) + n) for n in range(len(ids))]
        return f"dgpu{ids[0]}-{ids[-1]}" if is_span else f"dgpu{','.join(ids)}"

    def demand(self, task: str, gpus: int | None, turn: int = 0) -> Demand:
        """Raises InvalidSpec if the queue has no place for that many GPUs."""
        queue = self.queue
        demand = Demand(queue.name, task, queue.priority, turn, queue.slots)
        if gpus == 0 and self.cpu:
            return replace(demand, groups=(self.cpu,))
        if gpus is not None and not 0 <= gpus <= (queue.max_gpus_per_task or gpus):
            raise self._no_place_for(gpus, f"at most {queue.max_gpus_per_task}" if gpus > 0 else "no fewer than 0")
        if self.problem:
            return demand
        if self.cluster or (gpus is None and self.groups):
            return replace(demand, groups=self.groups)
        if gpus is None:
            fewest = queue.gpus_per_task or 1
            return replace(demand, pool=self.pool, fewest=fewest, most=max(fewest, queue.max_gpus_per_task))
        if 0 < gpus <= len(self.pool):
            return replace(demand, pool=self.pool, fewest=gpus, most=gpus)
        if groups := tuple(group for group in self.groups if len(group.gpus) == gpus):
            return replace(demand, groups=groups)
        sizes = {len(group.gpus) for group in self.groups}
        has = f"at most {len(self.pool)}" if self.pool else " or ".join(map(str, sorted(sizes)))
        raise self._no_place_for(gpus, has)

    def _no_place_for(self, gpus: int, has: str) -> InvalidSpec:
        return InvalidSpec(
            f'the task asks for {gpus} GPU{"s" * (gpus != 1)}, and queue "{self.queue.name}" gives a task {has}',
            "change --gpus, or choose another queue; `task-agent status` lists them",
        )


def place_all(queues: Iterable[QueueSettings], machine: Machine) -> dict[str, Placement]:
    queues = list(queues)
    return {queue.name: _place(queue, queues, machine) for queue in queues}


def _place(queue: QueueSettings, everyone: Sequence[QueueSettings], machine: Machine) -> Placement:
    try:
        load_plugin("source", queue.source)
        backend = load_plugin("backend", queue.backend)
    except InvalidConfig as error:
        return Placement(queue, problem=error.message)
    if backend.places_tasks:
        name = _cluster_worker(queue, backend.place_keys)
        alike = [other.slots for other in everyone if _cluster_worker(other, backend.place_keys) == name]
        return Placement(queue, (Group(name, capacity=max(alike)),), cluster=True)

    cpu_slots = [other.slots for other in everyone if other.cpu_worker == queue.cpu_worker and not _wants_gpus(other)]
    cpu = Group(queue.cpu_worker, capacity=max([*cpu_slots, queue.slots]))
    if queue.gpu_groups == "auto":
        if not machine.offered and machine.expects_gpus:
            return Placement(queue, cpu=cpu, problem=f"waiting for the GPUs: {machine.no_gpus}")
        return Placement(queue, tuple(Group.of([gpu]) for gpu in machine.offered) or (cpu,), machine.offered, cpu)
    if not _wants_gpus(queue):
        return Placement(queue, (cpu,))

    named = [group.split(",") for group in (*queue.gpu_groups, *queue.gpu_pool)]
    found = [[gpu for name in names if (gpu := machine.find(name))] for names in named]
    size = queue.gpus_per_task or 1
    if queue.gpu_groups:
        groups = [Group.of(gpus) for gpus, names in zip(found, named, strict=True) if len(gpus) == len(names)]
        placement = Placement(queue, tuple(dict.fromkeys(groups)))
    elif queue.gpu_pool:
        pool = tuple(dict.fromkeys(gpu for gpus in found for gpu in gpus))
        placement = Placement(queue, pool=pool if len(pool) >= size else ())
    else:
        starts = range(0, len(machine.offered) - size + 1, size)
        placement = Placement(queue, tuple(Group.of(machine.offered[start : start + size]) for start in starts))
    if placement.groups or placement.pool:
        return placement
    missing = ", ".join(dict.fromkeys(name for names in named for name in names if not machine.find(name)))
    there = machine.no_gpus or f"this machine has GPU {', '.join(gpu.id for gpu in machine.gpus)}"
    wanted = f"GPU {missing}" if missing else f"{size} GPU{'s' * (size > 1)}"
    return Placement(queue, problem=f"waiting for {wanted}: {there}")


def _cluster_worker(queue: QueueSettings, place_keys: Sequence[str]) -> str:
    """Queues that feed the same place share a worker, so that their priorities count."""
    section = queue.sections.get(queue.backend, {})
    parts = [queue.backend, *map(section.get, place_keys), queue.cpu_worker != "cpu" and queue.cpu_worker]
    name = "-".join(str(part) for part in parts if part)
    plain = re.sub(r"[^\w.,-]", "-", name)[:64]
    return plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):x}"


def _wants_gpus(queue: QueueSettings) -> bool:
    return bool(queue.gpu_groups or queue.gpus_per_task or queue.gpu_pool)
