"""Typed settings: agent.conf, and one QueueSettings for each queue."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from task_agent.model.base import Section
from task_agent.model.git_settings import GitSettings
from task_agent.model.package_settings import PackageSettings
from task_agent.model.units import Bytes, Count, Positive, Retention, Seconds

GIB = 1 << 30


class Hooks(Section, frozen=True):
    before: str = ""
    after: str = ""


class QueueSettings(Section, frozen=True):
    name: str
    source: str = "local"
    backend: str = "venv"
    gpu_groups: Literal["auto"] | tuple[str, ...] = ()
    gpus_per_task: Count = 0
    max_gpus_per_task: Count = 0
    gpu_pool: tuple[str, ...] = ()
    cpu_worker: str = "cpu"
    slots: Positive = 1
    priority: int = 0
    on_interrupt: Literal["fail", "requeue"] = "fail"
    retries: Count = 0
    timeout_s: Seconds | None = None
    setup_timeout_s: Seconds = 4 * 3600.0
    stop_grace_s: Seconds = 60.0
    keep_outputs_s: Retention | None = None
    max_log_size: Bytes = 10 * GIB
    environment: dict[str, str] = {}
    hooks: Hooks = Hooks()
    packages: PackageSettings = PackageSettings()
    git: GitSettings = GitSettings()
    # Not a key. A profile's tasks inherit the environment of its command line, in place of the daemon's.
    inherited: dict[str, str] | None = None
    # Each backend and each source owns the section of its name. These are checked, plain values of its `Options`.
    sections: dict[str, dict[str, Any]] = {}


class GpuSettings(Section, frozen=True):
    devices: tuple[str, ...] | None = None
    foreign_memory: Bytes = GIB // 2
    quiet_period_s: Seconds = 5.0


class CacheSettings(Section, frozen=True):
    max_size: Bytes = 50 * GIB


class DiskSettings(Section, frozen=True):
    min_free: Bytes = GIB
    min_free_inodes: Count = 10_000


class MetricsSettings(Section, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    address: str = "127.0.0.1"


class AgentSettings(Section, frozen=True):
    gpus: GpuSettings = GpuSettings()
    cache: CacheSettings = CacheSettings()
    disk: DiskSettings = DiskSettings()
    metrics: MetricsSettings = MetricsSettings()


class Settings(Section, frozen=True):
    agent: AgentSettings
    queues: dict[str, QueueSettings]
