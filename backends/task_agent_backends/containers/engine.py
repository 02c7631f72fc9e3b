"""The client of a container engine. Docker and podman share most requests, and an adapter supplies the others."""

import json
import os
import pwd
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import quote

from urllib3.exceptions import HTTPError

from task_agent.backend import BackendUnavailable, PrepareFailed, TaskAgentError

TIMEOUT_S = 120
NO_READ_TIMEOUT = (TIMEOUT_S, None)  # to connect, and for the answer
KILLED = 137
_SPARE_IDS = "1000000-1065535"
_FRAME_HEADER = re.compile(rb"[\0-\2]\0\0\0....", re.DOTALL)  # of each piece of a container's output
# What to create: the keys of `arguments.FLAGS`, with `entrypoint` as the whole command and mappings as dicts, and
# `image`, `working_dir`, `stop_timeout`, `auto_remove`, `use_config_proxy` and `gpus`.
ContainerSpec = dict[str, Any]
# Each limit's flag, and where both engines report what they kept of it.
_LIMITS = {
    "mem_limit": ("--memory", "Memory"),
    "memswap_limit": ("--memory-swap", "MemorySwap"),
    "mem_reservation": ("--memory-reservation", "MemoryReservation"),
    "cpu_quota": ("--cpus or --cpu-quota", "CpuQuota"),
    "cpu_shares": ("--cpu-shares", "CpuShares"),
    "cpuset_cpus": ("--cpuset-cpus", "CpusetCpus"),
    "cpuset_mems": ("--cpuset-mems", "CpusetMems"),
    "pids_limit": ("--pids-limit", "PidsLimit"),
}
_UNLIMITED = (None, "", 0, -1)


class EngineError(PrepareFailed):
    """The engine answered, with an error."""


class Image(NamedTuple):
    id: str
    environment: dict[str, str]
    entrypoint: list[str]


class ContainerState(NamedTuple):
    created: bool  # and never started
    ended: bool
    code: int
    out_of_memory: bool

    @property
    def running(self) -> bool:
        return not (self.created or self.ended)


def runtime_folder() -> str:
    return os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"


class Engine(ABC):
    """A container engine. Its methods raise BackendUnavailable if it does not answer, and EngineError if it refuses.

    An adapter implements the abstract methods with its SDK, and lets the SDK's exceptions through.
    """

    name: ClassVar[str]
    gpu_hint: ClassVar[str]
    SdkError: ClassVar[type[Any]]  # what the SDK raises for an error response; it has `status_code` and `explanation`
    wait_parameters: ClassVar[dict[str, Any]] = {}

    def __init__(self, host: str) -> None:
        self.host = host or self._default_host()

    @abstractmethod
    def _default_host(self) -> str: ...
    @abstractmethod
    def _call(self, method: str, path: str, **options: Any) -> Any: ...
    @abstractmethod
    def _version(self) -> str: ...
    @abstractmethod
    def _pull(self, name: str, login: dict[str, str] | None) -> Iterator[Any]: ...
    @abstractmethod
    def _create(self, name: str, spec: ContainerSpec) -> None: ...

    def shares_loopback(self) -> bool:
        """Return whether the network `host` is this machine's."""
        return True

    def login_files(self) -> list[str]:
        return [os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")]

    def version(self) -> str:
        with self._translating_errors():
            return self._version()

    def image(self, name: str) -> Image | None:
        with self._translating_errors(404):
            found = self._call("get", f"/images/{quote(name, safe='')}/json").json()
            config = found.get("Config") or {}
            environment = dict(item.partition("=")[::2] for item in config.get("Env") or ())
            return Image(found["Id"], environment, config.get("Entrypoint") or [])
        return None

    def pull(self, name: str, login: dict[str, str] | None) -> Iterator[dict[str, Any]]:
        """Pull an image, and yield the engine's progress events."""
        with self._translating_errors():
            for event in self._pull(name, login):
                if event.get("error"):  # a late failure comes as one more event
                    raise EngineError(event["error"])
                yield event

    def create(self, name: str, spec: ContainerSpec) -> None:
        """Create a container, replacing an earlier one of this name. Raise if the engine has dropped a limit."""
        try:
            with self._translating_errors():
                self._create(name, spec)
        except EngineError:
            if not self.state(name):
                raise
            self.remove(name)
            with self._translating_errors():
                self._create(name, spec)
        dropped = self._dropped_limits(name, spec)
        if dropped:
            self.remove(name)
            raise PrepareFailed(
                f"{self.name} cannot enforce {', '.join(dropped)} on this machine, and would run without",
                "remove the limit, or enable its cgroup controller; a rootless engine needs cgroup v2",
            )

    def _dropped_limits(self, name: str, spec: ContainerSpec) -> list[str]:
        limits = [limit for key, limit in _LIMITS.items() if spec.get(key) not in _UNLIMITED]
        if not limits:
            return []
        with self._translating_errors():
            kept = self._call("get", f"/containers/{name}/json").json()["HostConfig"]
        return [flag for flag, field in limits if kept.get(field) in _UNLIMITED]

    def start(self, name: str) -> None:
        with self._translating_errors():
            self._call("post", f"/containers/{name}/start")

    def state(self, name: str) -> ContainerState | None:
        with self._translating_errors(404, failure=BackendUnavailable):
            state = self._call("get", f"/containers/{name}/json").json()["State"]
            created = state["Status"] in ("created", "configured", "initialized")
            ended = state["Status"] in ("exited", "stopped", "dead", "removing")
            return ContainerState(created, ended, state["ExitCode"], state["OOMKilled"])
        return None

    def wait(self, name: str) -> None:
        with self._translating_errors(404, failure=BackendUnavailable):
            self._call("post", f"/containers/{name}/wait", params=self.wait_parameters, timeout=NO_READ_TIMEOUT)

    def signal(self, name: str, signal: str) -> None:
        try:
            with self._translating_errors(404, 409):
                self._call("post", f"/containers/{name}/kill", params={"signal": signal})
        except EngineError as error:
            state = self.state(name)
            if state and not state.ended:
                raise BackendUnavailable(error.message) from error

    def remove(self, name: str) -> None:
        """Remove a container and its anonymous volumes, killing it if need be."""
        params = {"force": True, "v": True, "volumes": True, "timeout": 0}  # Docker knows only the first two
        try:
            with self._translating_errors(404):
                self._call("delete", f"/containers/{name}", params=params)
        except EngineError as error:
            if self.state(name):  # as when an earlier removal is still under way
                raise BackendUnavailable(error.message) from error

    def names(self, prefix: str) -> list[str]:
        params = {"all": True, "filters": json.dumps({"name": [prefix]})}
        with self._translating_errors(failure=BackendUnavailable):
            found = self._call("get", "/containers/json", params=params)
            names = (name.lstrip("/") for container in found.json() for name in container["Names"])
            return [name for name in names if name.startswith(prefix)]

    def output(self, name: str) -> str:
        """Return the end of the output that the engine caught, which is only what came before init.sh took over."""
        with self._translating_errors(404, 500, 501):
            logs = self._call("get", f"/containers/{name}/logs", params={"stdout": True, "stderr": True, "tail": 20})
            return _FRAME_HEADER.sub(b"", logs.content).decode(errors="replace").strip()
        return ""

    def unpack(self, name: str, archive: IO[bytes]) -> None:
        params = {"path": "/", "copyUIDGID": False}  # else the archive's owners give way to the container's user
        with self._translating_errors():
            self._call("put", f"/containers/{name}/archive", params=params, data=archive, timeout=NO_READ_TIMEOUT)

    def commit(self, name: str, image: str = "", changes: Sequence[str] = ()) -> str:
        """Make an image from a container, and return its id."""
        from docker.utils import parse_repository_tag

        repository, tag = parse_repository_tag(image)
        params = {"container": name, "changes": changes}
        if image:
            params |= {"repo": repository, "tag": tag or "latest"}
        with self._translating_errors():
            return str(self._call("post", "/commit", params=params, timeout=NO_READ_TIMEOUT).json()["Id"])

    @contextmanager
    def _translating_errors(self, *harmless: int, failure: type[TaskAgentError] = EngineError) -> Iterator[None]:
        """Translate the SDK's exceptions.

        Args:
            *harmless: HTTP statuses to ignore.
            failure: What to raise for other statuses. BackendUnavailable suits requests that are not the task's fault.
        """
        try:
            yield
        except (OSError, HTTPError) as error:  # both SDKs raise subclasses of requests' errors
            if not (isinstance(error, self.SdkError) and error.status_code):
                raise BackendUnavailable(f"{self.name} does not answer at {self.host}", self._access_hint()) from error
            if error.status_code not in harmless:
                raise failure(f"{self.name}: {error.explanation}") from error

    def _access_hint(self) -> str:
        path, user = self.host.removeprefix("unix://"), str(os.geteuid())
        with suppress(KeyError):
            user = pwd.getpwuid(os.geteuid()).pw_name
        if os.path.exists(path) and not os.access(path, os.W_OK):
            allow = f"sudo usermod -aG docker {user}" if self.name == "docker" else f"let {user} write to {path}"
            return f"{allow}, and restart the agent"
        if not path.startswith("/run/user/"):
            return f"sudo systemctl enable --now {self.name}.socket, or set {self.name}.host"
        steps = [f"loginctl enable-linger {user}", f"systemctl --user -M {user}@ enable --now {self.name}.socket"]
        with suppress(OSError):
            if f"\n{user}:" not in "\n" + Path("/etc/subuid").read_text():  # a system user is given none
                steps.insert(0, f"usermod --add-subuids {_SPARE_IDS} --add-subgids {_SPARE_IDS} {user}")
        return " && ".join(f"sudo {step}" for step in steps)
