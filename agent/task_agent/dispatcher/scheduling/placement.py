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
class GpuInventory:
    """This machine's GPUs, as the settings narrow them."""

    gpus: tuple[Gpu, ...] = ()
    offered: tuple[Gpu, ...] = ()  # those that `auto` and `gpus_per_task` take
    no_gpus: str | None = None  # why there are none
    expects_gpus: bool = False  # there is a card without a working driver, so this is no CPU machine
    restricted: str | None = None  # why some are not offered

    def find(self, name: str) -> Gpu | None:
        """Return the GPU with this index or UUID or, as CUDA allows, with a UUID that begins so."""
        name = name.strip()
        found = [gpu for gpu in self.gpus if name == gpu.id or (len(name) > 4 and gpu.uuid.startswith(name))]
        return found[0] if len(found) == 1 else None

    def find_all(self, names: Iterable[str]) -> list[Gpu]:
        """Return the GPUs with these names, without any that is missing."""
        return list(filter(None, map(self.find, names)))


@dataclass(frozen=True)
class Placement:
    """Where one queue's tasks may run."""

    queue: QueueSettings
    groups: tuple[Group, ...] = ()  # each has a worker all the time
    pool: tuple[Gpu, ...] = ()  # groups of these get one on demand
    cpu: Group | None = None  # for `--gpus 0` on an auto queue
    cluster: bool = False
    problem: str | None = None  # why it has nowhere to run

    @property
    def pool_name(self) -> str:
        """The name under which a source sees the pool as one worker, since its real workers come and go."""
        ids = [gpu.id for gpu in self.pool]
        is_span = len(ids) > 2 and ids[0].isdecimal() and ids == [str(int(ids[0]) + n) for n in range(len(ids))]
        return f"dgpu{ids[0]}-{ids[-1]}" if is_span else f"dgpu{','.join(ids)}"

    def demand(self, task: str, gpus: int | None, turn: int = 0) -> Demand:
        """Return where a task that asks for `gpus` may run. Raises InvalidSpec if the queue never gives that many."""
        queue = self.queue
        demand = Demand(queue.name, task, queue.priority, turn, queue.slots)
        if gpus == 0 and self.cpu:
            return replace(demand, groups=(self.cpu,))
        if gpus and gpus < 0:
            raise self._no_place_for(gpus, "no fewer than 0")
        if gpus and 0 < queue.max_gpus_per_task < gpus:
            raise self._no_place_for(gpus, f"at most {queue.max_gpus_per_task}")
        if self.problem:
            return demand
        if self.cluster or (gpus is None and self.groups):
            return replace(demand, groups=self.groups)
        if gpus is None:
            fewest = queue.gpus_per_task or 1
            return replace(demand, pool=self.pool, fewest=fewest, most=max(fewest, queue.max_gpus_per_task))
        if 0 < gpus <= len(self.pool):
            return replace(demand, pool=self.pool, fewest=gpus, most=gpus)
        groups = tuple(group for group in self.groups if len(group.gpus) == gpus)
        if groups:
            return replace(demand, groups=groups)
        sizes = {len(group.gpus) for group in self.groups}
        has = f"at most {len(self.pool)}" if self.pool else " or ".join(map(str, sorted(sizes)))
        raise self._no_place_for(gpus, has)

    def _no_place_for(self, gpus: int, has: str) -> InvalidSpec:
        return InvalidSpec(
            f'the task asks for {gpus} GPU{"s" * (gpus != 1)}, and queue "{self.queue.name}" gives a task {has}',
            "change --gpus, or choose another queue; `task-agent status` lists them",
        )


def place_all(queues: Iterable[QueueSettings], inventory: GpuInventory) -> dict[str, Placement]:
    """Return each queue's placement, by its name."""
    queues = list(queues)
    return {queue.name: _place(queue, queues, inventory) for queue in queues}


def _place(queue: QueueSettings, all_queues: Sequence[QueueSettings], inventory: GpuInventory) -> Placement:
    try:
        load_plugin("source", queue.source)
        backend = load_plugin("backend", queue.backend)
    except InvalidConfig as error:
        return Placement(queue, problem=error.message)
    if backend.places_tasks:
        name = _cluster_worker(queue, backend.place_keys)
        alike = [other.slots for other in all_queues if _cluster_worker(other, backend.place_keys) == name]
        return Placement(queue, (Group(name, capacity=max(alike)),), cluster=True)

    cpu_slots = [other.slots for other in all_queues if other.cpu_worker == queue.cpu_worker and not _wants_gpus(other)]
    cpu = Group(queue.cpu_worker, capacity=max([*cpu_slots, queue.slots]))
    if queue.gpu_groups == "auto":
        if not inventory.offered and inventory.expects_gpus:
            return Placement(queue, cpu=cpu, problem=f"waiting for the GPUs: {inventory.no_gpus}")
        return Placement(queue, tuple(Group.of([gpu]) for gpu in inventory.offered) or (cpu,), inventory.offered, cpu)
    if not _wants_gpus(queue):
        return Placement(queue, (cpu,))
    return _place_on_gpus(queue, inventory)


def _place_on_gpus(queue: QueueSettings, inventory: GpuInventory) -> Placement:
    named = [group.split(",") for group in (*queue.gpu_groups, *queue.gpu_pool)]
    found = [inventory.find_all(names) for names in named]
    size = queue.gpus_per_task or 1
    if queue.gpu_groups:
        groups = [Group.of(gpus) for gpus, names in zip(found, named, strict=True) if len(gpus) == len(names)]
        placement = Placement(queue, tuple(dict.fromkeys(groups)))
    elif queue.gpu_pool:
        pool = tuple(dict.fromkeys(gpu for gpus in found for gpu in gpus))
        placement = Placement(queue, pool=pool if len(pool) >= size else ())
    else:
        starts = range(0, len(inventory.offered) - size + 1, size)
        placement = Placement(queue, tuple(Group.of(inventory.offered[start : start + size]) for start in starts))
    if placement.groups or placement.pool:
        return placement
    missing = ", ".join(dict.fromkeys(name for names in named for name in names if not inventory.find(name)))
    there = inventory.no_gpus or f"this machine has GPU {', '.join(gpu.id for gpu in inventory.gpus)}"
    wanted = f"GPU {missing}" if missing else f"{size} GPU{'s' * (size > 1)}"
    return Placement(queue, problem=f"waiting for {wanted}: {there}")


def _cluster_worker(queue: QueueSettings, place_keys: Sequence[str]) -> str:
    """Return the name of the queue's worker. Queues that feed the same place share one, so that priorities count."""
    section = queue.sections.get(queue.backend, {})
    parts = [queue.backend, *map(section.get, place_keys), queue.cpu_worker != "cpu" and queue.cpu_worker]
    name = "-".join(str(part) for part in parts if part)
    plain = re.sub(r"[^\w.,-]", "-", name)[:64]
    return plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):x}"


def _wants_gpus(queue: QueueSettings) -> bool:
    return bool(queue.gpu_groups or queue.gpus_per_task or queue.gpu_pool)
