"""This machine's NVIDIA GPUs, through NVML."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from task_agent.model.attempt import Gpu
from task_agent.threads import in_background

T = TypeVar("T")
DETECT_TIMEOUT_S = 30.0
_lock = threading.Lock()
_initialized = False


class GpuProcess(NamedTuple):
    pid: int
    memory_bytes: int | None


class GpuReading(NamedTuple):
    """The current use of one GPU. A figure that the driver does not report is None."""

    id: str
    name: str
    utilization_percent: int | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    temperature_c: int | None
    processes: tuple[GpuProcess, ...]  # compute processes only: a desktop's display is not one


class NoDriver(Exception):
    """NVML is not installed, or does not answer."""


def detect_gpus() -> list[Gpu]:
    """Return every GPU, each followed by its MIG instances. Raise NoDriver if NVML fails or hangs."""

    def detect() -> list[Gpu]:
        with _nvml(DETECT_TIMEOUT_S) as nvml:
            return [Gpu(id, nvml.nvmlDeviceGetUUID(each), nvml.nvmlDeviceGetName(each)) for id, each in _devices(nvml)]

    try:
        return in_background(detect).result(DETECT_TIMEOUT_S)
    except TimeoutError:
        raise NoDriver("it hangs") from None


def driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None without a driver."""
    try:
        with _nvml() as nvml:
            return str(nvml.nvmlSystemGetDriverVersion())
    except NoDriver:
        return None


def has_nvidia_card() -> bool:
    """Return whether the PCI bus has an NVIDIA display or 3D controller, with or without a driver."""
    bus = "/sys/bus/pci/devices"
    for device in os.listdir(bus) if os.path.isdir(bus) else ():
        with open(f"{bus}/{device}/vendor") as vendor, open(f"{bus}/{device}/class") as kind:
            if vendor.read().strip() == "0x10de" and kind.read().startswith("0x03"):
                return True
    return False


def read_gpus() -> list[GpuReading]:
    """Return the current use of each GPU and MIG instance, or nothing without a driver."""
    try:
        with _nvml() as nvml:
            return [_read(nvml, id, device) for id, device in _devices(nvml)]
    except NoDriver:
        return []


@contextmanager
def _nvml(timeout_s: float | None = None) -> Iterator[Any]:
    """Hold the lock on NVML, and yield its module.

    NVML stays initialized for as long as it works: without persistence mode, each initialization takes seconds.
    """
    import pynvml

    global _initialized
    if not _lock.acquire(timeout=-1 if timeout_s is None else timeout_s):
        raise TimeoutError
    works = False
    try:
        if not _initialized:
            pynvml.nvmlInit()
            _initialized = True
        yield pynvml
        works = pynvml.nvmlDeviceGetCount() > 0
    except pynvml.NVMLError as error:
        raise NoDriver(str(error)) from error
    finally:
        if _initialized and not works:  # only a new initialization sees a driver or GPUs that appear later
            _initialized = False
            _or_none(pynvml, pynvml.nvmlShutdown)
        _lock.release()


def _or_none(nvml: Any, call: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return call(*arguments)
    except nvml.NVMLError:
        return None


def _devices(nvml: Any) -> Iterator[tuple[str, Any]]:
    """Yield the id and the NVML handle of each GPU, followed by those of its MIG instances."""
    for index in range(nvml.nvmlDeviceGetCount()):
        device = _or_none(nvml, nvml.nvmlDeviceGetHandleByIndex, index)
        if device is None:  # one that has fallen off the bus must not hide the others
            continue
        yield str(index), device
        mig_enabled, _pending = _or_none(nvml, nvml.nvmlDeviceGetMigMode, device) or (False, False)
        for number in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device) if mig_enabled else 0):
            instance = _or_none(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, device, number)
            if instance is not None:
                yield f"{index}:{number}", instance


def _read(nvml: Any, id: str, device: Any) -> GpuReading:
    use = _or_none(nvml, nvml.nvmlDeviceGetUtilizationRates, device)
    memory = _or_none(nvml, nvml.nvmlDeviceGetMemoryInfo, device)
    processes = _or_none(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, device) or ()
    # Compositors and browsers open a compute context beside their graphics one.
    graphics_pids = {
        process.pid for process in _or_none(nvml, nvml.nvmlDeviceGetGraphicsRunningProcesses, device) or ()
    }
    return GpuReading(
        id,
        nvml.nvmlDeviceGetName(device),
        use.gpu if use else None,
        memory.used if memory else None,
        memory.total if memory else None,
        _or_none(nvml, nvml.nvmlDeviceGetTemperature, device, nvml.NVML_TEMPERATURE_GPU),
        tuple(
            GpuProcess(process.pid, process.usedGpuMemory) for process in processes if process.pid not in graphics_pids
        ),
    )
