"""Stands in for NVML, which needs a GPU. The file that FAKE_NVML names lists the GPUs; without it there is no driver.

Each GPU is {"compute": {pid: bytes}, "graphics": {pid: bytes}}. While one is {"hangs": {}}, reading it blocks.
One that is {"lost": {}} has fallen off the bus. With {"mig": {slot: instance}} it is in MIG mode, and each instance is
described like a GPU. {"mig_pending": {}} asks for that mode, which begins only at the next reset.
A handle is the GPU's index, followed by the slot for an instance.
"""

import json
import os
import time
from types import SimpleNamespace

NVML_TEMPERATURE_GPU = 0


class NVMLError(Exception):
    pass


def _gpus():
    try:
        with open(os.environ["FAKE_NVML"]) as file:
            return json.load(file)
    except FileNotFoundError:
        raise NVMLError("Driver Not Loaded") from None


def _open():
    _gpus()
    with open(os.environ["FAKE_NVML"] + ".opened", "a") as record:
        print(os.getpid(), file=record)


def _device(handle):
    index, *slot = handle
    return _gpus()[index]["mig"][slot[0]] if slot else _gpus()[index]


def _gpu_handle(index):
    if "lost" in _gpus()[index]:
        raise NVMLError("GPU is lost")
    return (index,)


def _mig_mode(handle):
    """Return the current mode and the pending one."""
    if not {"mig", "mig_pending"} & _device(handle).keys():
        _unsupported()
    return [int("mig" in _device(handle)), 1]


def _mig_handle(handle, slot):
    if str(slot) not in _device(handle)["mig"]:
        raise NVMLError("Not Found")
    return (*handle, str(slot))


def _uuid(handle):
    index, *slot = handle
    return f"MIG-000000{index}{slot[0]}" if slot else f"GPU-0000000{index}"


def _utilization(handle):
    if len(handle) > 1 or "mig" in _device(handle):
        _unsupported()
    return SimpleNamespace(gpu=90 if _processes(handle, "compute") else 0)


def _processes(handle, kind):
    while "hangs" in _device(handle):
        time.sleep(0.05)
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=size) for pid, size in _device(handle).get(kind, {}).items()]


def _memory(handle):
    sizes = {**_device(handle).get("graphics", {}), **_device(handle).get("compute", {})}
    return SimpleNamespace(used=sum(sizes.values()), total=24 << 30)


def _unsupported(*arguments):
    raise NVMLError("Not Supported")


globals().update(
    nvmlInit=_open,
    nvmlShutdown=lambda: None,
    nvmlSystemGetDriverVersion=lambda: "570.0",
    nvmlSystemGetCudaDriverVersion=lambda: 12080,
    nvmlDeviceGetCount=lambda: len(_gpus()),
    nvmlDeviceGetHandleByIndex=_gpu_handle,
    nvmlDeviceGetMigMode=_mig_mode,
    nvmlDeviceGetMaxMigDeviceCount=lambda handle: 7,
    nvmlDeviceGetMigDeviceHandleByIndex=_mig_handle,
    nvmlDeviceGetUUID=_uuid,
    nvmlDeviceGetName=lambda handle: "NVIDIA Fake",
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetUtilizationRates=_utilization,
    nvmlDeviceGetComputeRunningProcesses=lambda handle: _processes(handle, "compute"),
    nvmlDeviceGetGraphicsRunningProcesses=lambda handle: _processes(handle, "graphics"),
)


def __getattr__(name):
    if name.startswith("nvml"):
        return _unsupported
    raise AttributeError(name)
