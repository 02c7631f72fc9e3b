"""The `slurm` section of a queue."""

import math
import re
import shlex

from task_agent.backend import Bytes, Positive, Seconds, Section

# These would hide the job from the agent, or make more or fewer than one.
_RESERVED = re.compile(
    r"--(array|chdir|clusters|error|job-name|output|requeue|test-only|wait|wrap)(?![\w-])|-[aDMeJoW]"
)


class SlurmOptions(Section, frozen=True):
    partition: str = ""
    account: str = ""
    time_s: Seconds | str = ""
    memory: Bytes | None = None
    cpus: Positive | None = None
    gpu_type: str = ""
    arguments: str | tuple[str, ...] = ()
    poll_s: Seconds = 15.0

    def __post_init__(self) -> None:
        if not re.fullmatch(r"|\d+-\d+(:\d+){0,2}|\d+(:\d+){1,2}|UNLIMITED|INFINITE", self._time().upper()):
            raise ValueError('time: write a minute or more, like 90m, 2h or "1-12:00:00"')
        if self.poll_s < 1:
            raise ValueError("poll: the controller is asked once a second at most")
        for word in self._words():
            if reserved := _RESERVED.match(word):
                raise ValueError(f"arguments: {reserved[0]} cannot be used, since the agent could not follow the job")

    def sbatch_arguments(self, gpus: int) -> list[str]:
        flags = {
            "partition": self.partition,
            "account": self.account,
            "time": self._time(),
            "mem": self.memory and f"{math.ceil(self.memory / 2**20)}M",
            "cpus-per-task": self.cpus,
            "gres": gpus and ":".join(filter(None, ("gpu", self.gpu_type, str(gpus)))),
        }
        return [*(f"--{flag}={value}" for flag, value in flags.items() if value), *self._words()]

    def _time(self) -> str:
        if isinstance(self.time_s, str):
            return self.time_s
        return f"{math.ceil(self.time_s / 60)}:00" if self.time_s >= 60 else "too short"

    def _words(self) -> list[str]:
        """Split `arguments` into words. An item of a list is one word, or a flag and its value."""
        if isinstance(self.arguments, str):
            return shlex.split(self.arguments)
        return [
            word for item in self.arguments for word in (shlex.split(item) if re.match(r"-[\w-]+\s", item) else [item])
        ]
