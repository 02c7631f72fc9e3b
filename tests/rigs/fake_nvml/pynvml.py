"""Stands in for NVML, which needs a GPU. The file that FAKE_NVML names lists the GPUs; without it there is no driver.

Each GPU is {"compute": {pid: bytes}, "graphics": {pid: bytes}}. While one is {"hangs": {}}, reading it blocks.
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


def _processes(index, kind):
    while "hangs" in _gpus()[index]:
        time.sleep(0.05)
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=size) for pid, size in _gpus()[index].get(kind, {}).items()]


def _memory(index):
    sizes = {pid: size for kind in _gpus()[index].values() for pid, size in kind.items()}
    return SimpleNamespace(used=sum(sizes.values()), total=24 << 30)


def _unsupported(*arguments):
    raise NVMLError("Not Supported")


globals().update(
    nvmlInit=_open,
    nvmlShutdown=lambda: None,
    nvmlSystemGetDriverVersion=lambda: "570.0",
    nvmlSystemGetCudaDriverVersion=lambda: 12080,
    nvmlDeviceGetCount=lambda: len(_gpus()),
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetUUID=lambda index: f"GPU-0000000{index}",
    nvmlDeviceGetName=lambda index: "NVIDIA Fake",
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=90 if _processes(index, "compute") else 0),
    nvmlDeviceGetComputeRunningProcesses=lambda index: _processes(index, "compute"),
    nvmlDeviceGetGraphicsRunningProcesses=lambda index: _processes(index, "graphics"),
)


def __getattr__(name):
    if name.startswith("nvml"):
        return _unsupported
    raise AttributeError(name)
