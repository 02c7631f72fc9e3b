"""Which GPUs this machine has, and which of them somebody else is using."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from task_agent.dispatcher.scheduling.placement import GpuInventory
from task_agent.dispatcher.scheduling.scheduler import overlap
from task_agent.dispatcher.store import Store
from task_agent.model.attempt import Gpu
from task_agent.model.settings import GpuSettings
from task_agent.model.units import format_size
from task_agent.node.gpus import GpuReading, NoDriver, detect_gpus, has_nvidia_card, read_gpus
from task_agent.protocol.loop import Loop

READING_FRESH_S = 0.25
READING_OVERDUE_S = 3.0


class Detection(NamedTuple):
    gpus: Sequence[Gpu]
    why_none: str = "the driver lists none"


def detect() -> Detection:
    """Ask the driver for its GPUs. This blocks for a while if the driver hangs."""
    try:
        return Detection(detect_gpus())
    except NoDriver as error:
        return Detection((), f"the NVIDIA driver does not answer ({error})")


def gpu_inventory(settings: GpuSettings, detection: Detection | None = None) -> GpuInventory:
    """Return the GPUs that queues may use: the detected ones, as `gpus.devices` or CUDA_VISIBLE_DEVICES narrow them."""
    detected, why_none = detection or detect()
    split_by_mig = {gpu.id.partition(":")[0] for gpu in detected if ":" in gpu.id}
    everything = GpuInventory(tuple(detected), tuple(gpu for gpu in detected if gpu.id not in split_by_mig))
    if settings.devices is not None:
        declared = tuple(everything.find(name) or _undetected_gpu(name) for name in settings.devices)
        return GpuInventory(declared, declared, None if declared else "gpus.devices is empty")
    if not detected:
        hint = "; set gpus.devices in agent.conf if they cannot be detected, or to [] to do without"
        return GpuInventory(no_gpus=why_none + hint, expects_gpus=has_nvidia_card())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return everything
    offered = tuple(everything.find_all(visible.split(",")))
    why = f"the daemon was started with CUDA_VISIBLE_DEVICES={visible}, so it leaves the other GPUs alone"
    return GpuInventory(everything.gpus, offered, restricted=why if len(offered) < len(everything.offered) else None)


def _undetected_gpu(name: str) -> Gpu:
    return Gpu(name.strip(), name if name.startswith(("GPU-", "MIG-")) else "")


class ForeignUse:
    """Tracks the GPUs that we have not leased, and on which compute processes hold memory."""

    def __init__(self) -> None:
        self._in_use: dict[str, str] = {}  # a description, by the GPU's id
        self._quiet_until: dict[str, float] = {}

    def observe(self, readings: Sequence[GpuReading], leased: Sequence[Gpu], settings: GpuSettings) -> None:
        """Take in new readings. `leased` must hold every GPU that was ours at any moment while they were taken."""
        for reading in readings:
            # Without rights to another user's process, the driver gives no figure for it.
            sizes = [process.memory_bytes for process in reading.processes]
            used = (reading.memory_used_bytes or 0) if None in sizes else sum(filter(None, sizes))
            if sizes and used >= settings.foreign_memory and not overlap([Gpu(reading.id)], leased):
                pids = ", ".join(str(process.pid) for process in reading.processes)
                self._in_use[reading.id] = f"someone else is using it: process {pids} holds {format_size(used)}"
            elif reading.id in self._in_use:
                del self._in_use[reading.id]
                self._quiet_until[reading.id] = time.monotonic() + settings.quiet_period_s

    def problems(self) -> dict[str, str]:
        just_used = (id for id, until in self._quiet_until.items() if until > time.monotonic())
        return dict.fromkeys(just_used, "someone else has just used it") | self._in_use


class GpuMonitor:
    """Detects and reads the GPUs on threads, so that a driver that hangs holds up only the tasks that need it."""

    def __init__(self, loop: Loop, store: Store) -> None:
        self.inventory = GpuInventory()
        self.on_change: Callable[[], None] = lambda: None  # called when a later detection changes the inventory
        self._loop, self._store = loop, store
        self._settings = GpuSettings()
        self._detection = detect()
        self._foreign = ForeignUse()
        self._reading_since: float | None = None
        self._leased_since_then: list[Gpu] = []
        self._fresh_until = 0.0
        self._not_read: list[Gpu] = []  # leased during the last reading, which therefore says nothing of them
        loop.every(2, self.start_reading)

    def configure(self, settings: GpuSettings) -> None:
        self._settings = settings
        self.inventory = gpu_inventory(settings, self._detection)

    def detect_again(self) -> None:
        def adopt(detection: Detection) -> None:
            if detection.gpus or not self._detection.gpus:  # a driver that fails for a while takes no GPU away
                before, self._detection = self.inventory, detection
                self.configure(self._settings)
                if self.inventory != before:
                    self.on_change()

        self._loop.one_at_a_time("detect", detect, adopt)

    def start_reading(self) -> None:
        """Begin to read who is using the GPUs, unless a reading is under way or no GPU was detected."""

        def observe(readings: Future[list[GpuReading]]) -> None:
            self._reading_since, self._fresh_until = None, time.monotonic() + READING_FRESH_S
            self._not_read = list(self._leased_since_then)
            self._foreign.observe(readings.result(), self._not_read, self._settings)

        if self._reading_since is None and any(gpu.name for gpu in self.inventory.gpus):
            self._reading_since = time.monotonic()
            self._leased_since_then = [gpu for attempt in self._store.leases() for gpu in attempt.gpus]
            self._loop.background(read_gpus, observe)

    def note_lease(self, gpus: Sequence[Gpu]) -> None:
        """Keep a reading that is under way from taking our new task for somebody else's process."""
        self._leased_since_then += gpus

    def needs_reading(self, gpus: Sequence[Gpu]) -> bool:
        """Return whether these GPUs must be read again before they are leased."""
        is_fresh = time.monotonic() < self._fresh_until and not overlap(gpus, self._not_read)
        return not is_fresh and any(gpu.name for gpu in gpus)

    def problems(self) -> dict[str, str]:
        """Return the ids of the GPUs that cannot be leased now, each with the reason."""
        if self._reading_since is not None and time.monotonic() - self._reading_since > READING_OVERDUE_S:
            return {gpu.id: "the NVIDIA driver does not answer" for gpu in self.inventory.gpus if gpu.name}
        return self._foreign.problems()
