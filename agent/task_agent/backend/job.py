"""The job that a backend is given, and the one rule by which a command's variables are composed.

From weakest to strongest:

1. What the command inherits: the daemon's variables, or an image's.
2. The queue's `environment`.
3. The backend's defaults: `-e` among a container's arguments.
4. The task's own: `--env`.
5. What activates the task's environment, such as PATH.
6. The agent's: TASK_AGENT_*, PWD and those for GPUs.

Steps 2, 4 and 6 make `Job.environment`. `Job.compose` adds the rest.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from task_agent.backend.launch import GpuNumbering, Launch, LaunchSpec
from task_agent.backend.setup import Setup
from task_agent.model.attempt import Gpu
from task_agent.model.conventions import Conventions
from task_agent.model.settings import QueueSettings
from task_agent.model.task import InPlace, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.environment import MARKER, inherited_environment
from task_agent.plugins import source_conventions

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Job:
    """An attempt whose code is in place, ready for a backend to prepare and start.

    Attributes:
        attempt: The attempt's id, "TASK.NUMBER". TASK consists of letters and digits.
        spec: What the task asks for: its command, requirements, image and variables.
        queue: Its queue's settings.
        gpus: The GPUs that are leased to it on this machine. Empty on a cluster.
        folder: Where its files and logs are.
        root: The top folder of its code.
        cwd: Its working folder.
        environment: The queue's and the task's variables, PYTHONPATH and TASK_AGENT_*. `compose` gives the final ones.
        setup: Its setup log, and the means to run tools.
        nonce: Random text that differs each time the attempt is set up. With it in their names, new remote objects are
            not confused with earlier ones that are still being removed.
    """

    attempt: str
    spec: TaskSpec
    queue: QueueSettings
    gpus: tuple[Gpu, ...]
    folder: AttemptFolder
    root: Path
    cwd: Path
    environment: dict[str, str]
    setup: Setup
    nonce: str = field(default_factory=lambda: os.urandom(4).hex())

    @property
    def conventions(self) -> Conventions:
        """Which variables have a special meaning to the tasks of this job's source."""
        return source_conventions().get(self.queue.source, Conventions())

    @property
    def inherited(self) -> dict[str, str]:
        """The daemon's variables that the task may inherit."""
        return inherited_environment(self.queue.inherited)

    @property
    def gpu_count(self) -> int:
        """How many GPUs the task asks for, itself or through its queue."""
        return self.queue.gpus_per_task if self.spec.gpus is None else self.spec.gpus

    def server_urls(self, variables: Mapping[str, str]) -> list[str]:
        """Return the URLs of the servers that these variables name. A task may call any source's server."""
        names = (name for conventions in source_conventions().values() for name in conventions.server_variables)
        return [variables[name] for name in names if variables.get(name)]

    def compose(
        self,
        launch: Launch,
        *,
        base: Mapping[str, str] | None = None,
        defaults: Mapping[str, str] | None = None,
        numbering: GpuNumbering = GpuNumbering.HOST,
    ) -> LaunchSpec:
        """Return everything that the command gets. This has no side effects.

        Args:
            launch: The command line, and the variables that activate its environment.
            base: The weakest variables. By default `inherited`; pass `{}` for a command in an image.
            defaults: Variables that outrank the queue's and yield to the task's own. A PYTHONPATH among them is
                appended to the task's.
            numbering: How CUDA numbers the GPUs where the command runs.
        """
        base, defaults = self.inherited if base is None else base, defaults or {}
        # What a source has set for the task, such as its server's address, may need correcting for a container.
        own = [name for name in self.spec.environment if not name.startswith(self.conventions.overridable_prefixes)]
        variables = {**base, **self.environment, **defaults, **{name: self.environment[name] for name in own}}
        if "PYTHONPATH" in defaults:
            variables["PYTHONPATH"] = join_paths(self.environment.get("PYTHONPATH"), defaults["PYTHONPATH"])
        variables |= launch.environment
        for name in GPU_VARIABLES:
            variables.pop(name, None)
        variables |= _gpu_variables(self.gpus, numbering) | agent_variables(self.attempt, self.folder)
        variables |= {"PWD": str(self.cwd), MARKER: str(self.folder.path)}

        in_place = [self.root] if isinstance(self.spec.code, InPlace) else []
        return LaunchSpec(
            argv=launch.argv,
            cwd=self.cwd,
            variables=variables,
            folders=(self.folder.tree, self.folder.private),
            external_paths=(*map(Path, self.spec.linked), *in_place),
            gpus=self.gpus,
            gpu_count=self.gpu_count,
            stop_grace_s=self.queue.stop_grace_s,
            view=launch.view,
        )


def job_environment(
    attempt: str, folder: AttemptFolder, queue: QueueSettings, own: Mapping[str, str]
) -> dict[str, str]:
    """Return `Job.environment` for a task whose own variables are `own`."""
    unbuffered = {"PYTHONUNBUFFERED": "1"}  # also for a Python that a shell script starts
    return {**unbuffered, **queue.environment, **own, **agent_variables(attempt, folder)}


def agent_variables(attempt: str, folder: AttemptFolder) -> dict[str, str]:
    task, _, number = attempt.rpartition(".")
    return {"TASK_AGENT_TASK_ID": task, "TASK_AGENT_ATTEMPT": number, "TASK_AGENT_OUTPUT_DIR": str(folder.output)}


def join_paths(*paths: str | None) -> str:
    """Join search paths such as PYTHONPATH, leaving out empty ones."""
    return os.pathsep.join(filter(None, paths))


def _gpu_variables(gpus: Sequence[Gpu], numbering: GpuNumbering) -> dict[str, str]:
    if numbering is GpuNumbering.CLUSTER:
        return {}
    for_cuda = for_runtime = [gpu.cuda_name for gpu in gpus]
    if numbering is not GpuNumbering.HOST:
        for_runtime = [gpu.uuid or gpu.id for gpu in gpus]
    if numbering is GpuNumbering.CONTAINER:
        for_cuda = [str(number) for number in range(len(gpus))]
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order, in which GPUs are leased
        "CUDA_VISIBLE_DEVICES": ",".join(for_cuda),
        "NVIDIA_VISIBLE_DEVICES": ",".join(for_runtime) or "none",  # CUDA's images say "all"
    }
