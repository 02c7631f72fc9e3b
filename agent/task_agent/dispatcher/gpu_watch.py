"""Which GPUs there are, and which of them somebody else is using."""

import math
import os
import time
from collections.abc import Sequence

from task_agent.dispatcher.placement import Machine
from task_agent.dispatcher.scheduler import overlap
from task_agent.host.gpus import GpuReading, NoDriver, detect_gpus, has_nvidia_card
from task_agent.model.attempt import Gpu
from task_agent.model.settings import GpuSettings
from task_agent.model.units import format_size


def survey(settings: GpuSettings) -> Machine:
    try:
        detected, why = detect_gpus(), "the driver lists none"
    except NoDriver as error:
        detected, why = [], f"the NVIDIA driver does not answer ({error})"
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
