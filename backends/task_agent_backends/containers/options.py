"""The `docker` and `podman` sections of a queue."""

from typing import Literal

from task_agent_backends.images.options import ImageOptions


class EngineOptions(ImageOptions, frozen=True):
    host: str = ""
    pull: Literal["missing", "always", "never"] = "missing"
    python: str = ""
    gpus_through: Literal["auto", "cdi", "environment"] = "auto"
    forward_ssh_agent: bool = False
    host_paths: dict[str, str] = {}  # where the agent itself is in a container: its path -> the engine's
    files: dict[str, str] = {}  # path in the container, where ~ is its home -> this machine's file, read-only
    caches: dict[str, str] = {}  # variable -> the folder that it names and tasks share; "" for one in the agent's cache

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.host and not self.host.startswith(("unix:///", "tcp://")):
            raise ValueError(f'host is {self.host!r}; write it as "unix:///run/docker.sock"')
        for name in self.caches:
            if not name.isidentifier():
                raise ValueError(f'caches: {name!r} is no variable; write it as {{ HF_HOME = "/data/hf" }}')
