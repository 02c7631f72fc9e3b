"""What the backends that hand tasks to a cluster share."""

import re
import shlex
from collections.abc import Mapping

from task_agent.backend import InvalidSpec, Job

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")  # the cluster's to set


def gpus_wanted(job: Job) -> int:
    return job.queue.gpus_per_task if job.spec.gpus is None else job.spec.gpus


def exports(variables: Mapping[str, str]) -> str:
    """Shell lines that set them. A file of these keeps the values out of every argv and of the cluster's records."""
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InvalidSpec(f"{name!r} cannot name a variable on a cluster", "use letters, digits and _")
    return "".join(line("export", f"{name}={value}") for name, value in variables.items() if name not in GPU_VARIABLES)


def line(*words: object) -> str:
    """One shell command, in which each word stays text."""
    if "\0" in (text := shlex.join(map(str, words))):
        raise InvalidSpec("the task's command or variables hold a NUL character", "remove it")
    return text + "\n"
