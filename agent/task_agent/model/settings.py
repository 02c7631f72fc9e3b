"""The typed contents of agent.conf and of the queue files. docs/configuration.md describes each key."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from task_agent.model.base import Section
from task_agent.model.git_settings import GitSettings
from task_agent.model.package_settings import PackageSettings
from task_agent.model.units import Bytes, Count, Positive, Retention, Seconds

GIB = 1 << 30


class Hooks(Section, frozen=True):
    """Bash scripts that run on the agent's machine before and after each attempt's command."""

    before: str = ""
    after: str = ""


class QueueSettings(Section, frozen=True):
    """The settings of one queue. A key in its file is the field's name without the suffix `_s`.

    Attributes:
        name: What `--queue` calls it.
        source: The plugin that its tasks come from.
        backend: The plugin that runs them.
        gpu_groups: The groups of GPUs that a task may get, such as "0" or "0,1". "auto" makes one for each GPU.
        gpus_per_task: The size of the groups that the GPUs are split into. On a cluster, what each task asks for.
        max_gpus_per_task: The most GPUs that a task gets from `gpu_pool`.
        gpu_pool: GPUs from which groups are made on demand.
        cpu_worker: The worker for a queue without GPUs. Queues that name the same one share it.
        slots: How many attempts run at once on each group.
        priority: Queues with a higher one are served first.
        on_interrupt: Whether an interrupted task fails or runs again.
        retries: How many more attempts a failed task gets.
        timeout_s: The limit on the command of each attempt.
        setup_timeout_s: The limit on everything before the command, and on `hooks.after`.
        stop_grace_s: The time between SIGTERM and SIGKILL.
        keep_outputs_s: How long an ended task's files are kept. None means for ever.
        max_log_size: The size in bytes above which the middle of a task's log is dropped.
        environment: Variables for its tasks.
        hooks: Scripts to run around each command.
        packages: How environments are built.
        git: How code is fetched.
        inherited: For a profile's queue, the variables that its tasks inherit in place of the daemon's. Not a key.
        sections: Each backend's and source's own section by name, as plain data that matches its `Options`.
    """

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
    inherited: dict[str, str] | None = None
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
    """The settings in agent.conf, which apply to the whole machine."""

    gpus: GpuSettings = GpuSettings()
    cache: CacheSettings = CacheSettings()
    disk: DiskSettings = DiskSettings()
    metrics: MetricsSettings = MetricsSettings()


class Settings(Section, frozen=True):
    """The whole configuration, with the queues by name."""

    agent: AgentSettings
    queues: dict[str, QueueSettings]
