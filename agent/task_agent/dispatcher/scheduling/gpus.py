"""Which GPUs there are, and which of them somebody else is using."""

import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from task_agent.dispatcher.scheduling.placement import Machine
from task_agent.dispatcher.scheduling.scheduler import overlap
from task_agent.model.attempt import Gpu
from task_agent.model.settings import GpuSettings
from task_agent.model.units import format_size
from task_agent.node.gpus import GpuReading, NoDriver, detect_gpus, has_nvidia_card, read_gpus
from task_agent.protocol.loop import Loop

FRESH_S = 0.25
OVERDUE_S = 3.0


class Detection(NamedTuple):
    gpus: Sequence[Gpu]
    why_none: str = "the driver lists none"


def detect() -> Detection:
    """May take as long as a driver that hangs is waited for."""
    try:
        return Detection(detect_gpus())
    except NoDriver as error:
        return Detection((), f"the NVIDIA driver does not answer ({error})")


def survey(settings: GpuSettings, found: Detection | None = None) -> Machine:
    detected, why = found or detect()
    split = {gpu.id.partition(":")[0] for gpu in detected if ":" in gpu.id}
    machine = Machine(tuple(detected), tuple(gpu for gpu in detected if gpu.id not in split))
    if settings.devices is not None:
        declared = tuple(machine.find(name) or Gpu(name.strip(), _uuid(name)) for name in settings.devices)
        return Machine(declared, declared, "" if declared else "gpus.devices is empty")
    if not detected:
        hint = "; set gpus.devices in agent.conf if they cannot be detected, or to [] to do without"
        return Machine(no_gpus=why + hint, expects_gpus=has_nvidia_card())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # a daemon that was given part of a machine
        offered = tuple(gpu for name in visible.split(",") if (gpu := machine.find(name)))
        why = f"the daemon was started with CUDA_VISIBLE_DEVICES={visible}, so it leaves the other GPUs alone"
        return Machine(machine.gpus, offered, restricted=why if len(offered) < len(machine.offered) else "")
    return machine


def _uuid(name: str) -> str:
    return name if name.startswith(("GPU-", "MIG-")) else ""


class ForeignUse:
    """A GPU that we have not leased, and on which compute processes hold memory, is somebody else's."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, str]] = {}

    def observe(self, readings: Sequence[GpuReading], leased: Sequence[Gpu], settings: GpuSettings) -> None:
        """`leased` holds every GPU that was ours at any moment while the readings were taken."""
        for reading in readings:
            # Without rights to another user's process, the driver gives no figure for it.
            sizes = [process.memory_bytes for process in reading.processes]
            used = (reading.memory_used_bytes or 0) if None in sizes else sum(filter(None, sizes))
            if sizes and used >= settings.foreign_memory and not overlap([Gpu(reading.id)], leased):
                pids = ", ".join(str(process.pid) for process in reading.processes)
                self._seen[reading.id] = (
                    math.inf,
                    f"someone else is using it: process {pids} holds {format_size(used)}",
                )
            elif self._seen.get(reading.id, (0.0,))[0] == math.inf:
                self._seen[reading.id] = (time.monotonic() + settings.quiet_period_s, "someone else has just used it")

    def problems(self) -> dict[str, str]:
        return {id: why for id, (until, why) in self._seen.items() if until > time.monotonic()}


class GpuWatch:
    """Reads the GPUs on a thread, so that a driver that hangs holds up only the tasks that need it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._foreign = ForeignUse()
        self._asked_at = math.inf  # of the reading that is under way
        self._ours: list[Gpu] = []  # at any moment since then
        self._read_at = -math.inf
        self._unread: list[Gpu] = []  # ours during the last reading, which therefore says nothing of them

    def look(self, leased: Sequence[Gpu], settings: GpuSettings) -> None:
        """Starts a reading, unless one is under way."""

        def observe(readings: Future[list[GpuReading]]) -> None:
            self._asked_at, self._read_at, self._unread = math.inf, time.monotonic(), list(self._ours)
            self._foreign.observe(readings.result(), self._ours, settings)

        if self._asked_at == math.inf:
            self._asked_at, self._ours = time.monotonic(), list(leased)
            self._loop.background(read_gpus, observe)

    def leasing(self, gpus: Sequence[Gpu]) -> None:
        self._ours += gpus

    def just_read(self, gpus: Sequence[Gpu]) -> bool:
        return time.monotonic() - self._read_at < FRESH_S and not overlap(gpus, self._unread)

    def problems(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """Why each that cannot be leased just now cannot, by id."""
        if time.monotonic() - self._asked_at > OVERDUE_S:
            return {gpu.id: "the NVIDIA driver does not answer" for gpu in gpus if gpu.name}
        return self._foreign.problems()
