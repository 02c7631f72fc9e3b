"""The machine's load, in the server's units: percent, MB, and MB a second."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from task_agent.clearml.source.api import Json
from task_agent.model.attempt import Gpu
from task_agent.node.gpus import GpuReading, read_gpus

MB = 1 << 20


class LoadSampler:
    """Samples the machine's load. Rates are averages between the last two samples."""

    def __init__(self) -> None:
        self._counters, self._at = _counters(), time.monotonic()
        self._machine: Json = {}
        self._gpus: dict[str, GpuReading] = {}
        psutil.cpu_percent(percpu=True)

    def sample(self) -> None:
        counters, now, memory = _counters(), time.monotonic(), psutil.virtual_memory()
        grown = {name: max(count - self._counters.get(name, count), 0) for name, count in counters.items()}
        self._machine = {name: round(count / MB / (now - self._at), 3) for name, count in grown.items()}
        self._machine |= {"memory_used": (memory.total - memory.available) // MB, "memory_free": memory.available // MB}
        self._machine["cpu_usage"] = psutil.cpu_percent(percpu=True)
        sensors = psutil.sensors_temperatures()
        if cores := sensors.get("coretemp") or sensors.get("k10temp"):
            self._machine["cpu_temperature"] = [core.current for core in cores]
        self._gpus = {reading.id: reading for reading in read_gpus()}
        self._counters, self._at = counters, now

    def statistics(self, gpus: Sequence[Gpu], disk_path: str) -> Json:
        """Return the last sample: the machine's figures, and those of one worker's GPUs."""
        figures = dict(self._machine)
        for name, path in (("disk_free_home", disk_path or "~"), ("disk_free_temp", tempfile.gettempdir())):
            with suppress(OSError):  # as `df` and clearml-agent count: blocks that are reserved are left out
                figures[name] = round(100 - psutil.disk_usage(os.path.expanduser(path)).percent, 1)
        for reading in (self._gpus[gpu.id] for gpu in gpus if gpu.id in self._gpus):
            values = {"gpu_usage": reading.utilization_percent, "gpu_temperature": reading.temperature_c}
            if reading.memory_used_bytes is not None and reading.memory_total_bytes is not None:
                values["gpu_memory_used"] = reading.memory_used_bytes // MB
                values["gpu_memory_free"] = (reading.memory_total_bytes - reading.memory_used_bytes) // MB
            for name, value in values.items():
                if value is not None:
                    figures.setdefault(name, []).append(value)
        return figures


def _counters() -> dict[str, int]:
    disk, network = psutil.disk_io_counters(), psutil.net_io_counters()
    counters = {"disk_read": disk.read_bytes, "disk_write": disk.write_bytes} if disk else {}
    return counters | ({"network_rx": network.bytes_recv, "network_tx": network.bytes_sent} if network else {})
