"""This machine's NVIDIA GPUs, through NVML."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from task_agent.model.attempt import Gpu
from task_agent.threads import in_background

T = TypeVar("T")
PATIENCE_S = 30.0
_lock = threading.Lock()
_open = False


class GpuProcess(NamedTuple):
    pid: int
    memory_bytes: int | None


class GpuReading(NamedTuple):
    """A figure that the driver does not give is None."""

    id: str
    name: str
    utilization_percent: int | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    temperature_c: int | None
    processes: tuple[GpuProcess, ...]  # compute processes only: a desktop's display is not one


class NoDriver(Exception):
    """NVML is not there, or does not answer."""


def detect_gpus() -> list[Gpu]:
    """Every GPU, each followed by its MIG instances. Raises NoDriver."""

    def detect() -> list[Gpu]:
        with _nvml(PATIENCE_S) as nvml:
            return [Gpu(id, nvml.nvmlDeviceGetUUID(each), nvml.nvmlDeviceGetName(each)) for id, each in _devices(nvml)]

    try:
        return in_background(detect).result(PATIENCE_S)
    except TimeoutError:
        raise NoDriver("it hangs") from None


def driver_version() -> str:
    """Empty without a driver."""
    try:
        with _nvml() as nvml:
            return str(nvml.nvmlSystemGetDriverVersion())
    except NoDriver:
        return ""


def has_nvidia_card() -> bool:
    """Whether there is hardware, with or without a driver: a 3D or display controller from NVIDIA on the PCI bus."""
    bus = "/sys/bus/pci/devices"
    for device in os.listdir(bus) if os.path.isdir(bus) else ():
        with open(f"{bus}/{device}/vendor") as vendor, open(f"{bus}/{device}/class") as kind:
            if vendor.read().strip() == "0x10de" and kind.read().startswith("0x03"):
                return True
    return False


def read_gpus() -> list[GpuReading]:
    """Use of each GPU and MIG instance just now. Empty without a driver."""
    try:
        with _nvml() as nvml:
            return [_read(nvml, id, device) for id, device in _devices(nvml)]
    except NoDriver:
        return []


@contextmanager
def _nvml(wait_s: float = -1) -> Iterator[Any]:
    """Stays open while it works: without persistence mode, each opening brings every GPU up, which takes seconds."""
    import pynvml

    global _open
    if not _lock.acquire(timeout=wait_s):
        raise TimeoutError
    works = False
    try:
        if not _open:
            pynvml.nvmlInit()
            _open = True
        yield pynvml
        works = pynvml.nvmlDeviceGetCount() > 0
    except pynvml.NVMLError as error:
        raise NoDriver(str(error)) from error
    finally:
        if _open and not works:  # only a new opening sees a driver or GPUs that come later
            _open = False
            _optional(pynvml, pynvml.nvmlShutdown)
        _lock.release()


def _optional(nvml: Any, call: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return call(*arguments)
    except nvml.NVMLError:
        return None


def _devices(nvml: Any) -> Iterator[tuple[str, Any]]:
    for index in range(nvml.nvmlDeviceGetCount()):
        # One that has fallen off the bus must not hide the others.
        if (device := _optional(nvml, nvml.nvmlDeviceGetHandleByIndex, index)) is None:
            continue
        yield str(index), device
        if (_optional(nvml, nvml.nvmlDeviceGetMigMode, device) or [0])[0]:
            for number in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
                if (instance := _optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, device, number)) is not None:
                    yield f"{index}:{number}", instance


def _read(nvml: Any, id: str, device: Any) -> GpuReading:
    use = _optional(nvml, nvml.nvmlDeviceGetUtilizationRates, device)
    memory = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, device)
    processes = _optional(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, device) or ()
    # Compositors and browsers open a compute context beside their graphics one.
    drawing = {process.pid for process in _optional(nvml, nvml.nvmlDeviceGetGraphicsRunningProcesses, device) or ()}
    return GpuReading(
        id,
        nvml.nvmlDeviceGetName(device),
        use.gpu if use else None,
        memory.used if memory else None,
        memory.total if memory else None,
        _optional(nvml, nvml.nvmlDeviceGetTemperature, device, nvml.NVML_TEMPERATURE_GPU),
        tuple(GpuProcess(process.pid, process.usedGpuMemory) for process in processes if process.pid not in drawing),
    )
