"""A container engine. Docker's API and podman's share most of their requests; an adapter supplies the others."""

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

from task_agent.backend import BackendUnavailable, PrepareFailed
from task_agent.model.errors import TaskAgentError

TIMEOUT_S = 120
PATIENT = (TIMEOUT_S, None)  # to connect, and for the answer
KILLED = 137
_SPARE_IDS = "1000000-1065535"
_FRAME_HEADER = re.compile(rb"[\0-\2]\0\0\0....", re.DOTALL)  # of each piece of a container's output
# What to create: the keys of `arguments.FLAGS`, with `entrypoint` as the whole command and mappings as dicts, and
# `image`, `working_dir`, `stop_timeout`, `auto_remove`, `use_config_proxy` and `gpus`.
Spec = dict[str, Any]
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


class Refused(PrepareFailed):
    """The engine answered, with an error."""


class Image(NamedTuple):
    id: str
    environment: dict[str, str]
    entrypoint: list[str]


class State(NamedTuple):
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
    """An adapter's abstract methods talk to its SDK, and let its exceptions through."""

    name: ClassVar[str]
    gpu_hint: ClassVar[str]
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
    def _create(self, name: str, spec: Spec) -> None: ...

    def shares_loopback(self) -> bool:
        """Whether its network `host` is this machine's."""
        return True

    def login_files(self) -> list[str]:
        return [os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")]

    def version(self) -> str:
        with self._asking():
            return self._version()

    def image(self, name: str) -> Image | None:
        with self._asking(404):
            found = self._call("get", f"/images/{quote(name, safe='')}/json").json()
            config = found.get("Config") or {}
            environment = dict(item.partition("=")[::2] for item in config.get("Env") or ())
            return Image(found["Id"], environment, config.get("Entrypoint") or [])
        return None

    def pull(self, name: str, login: dict[str, str] | None) -> Iterator[dict[str, Any]]:
        """Progress, in the engine's own form. Both report a late failure as one more item."""
        with self._asking():
            for event in self._pull(name, login):
                if event.get("error"):
                    raise Refused(event["error"])
                yield event

    def create(self, name: str, spec: Spec) -> None:
        """Replaces an earlier container of this name."""
        try:
            with self._asking():
                self._create(name, spec)
        except Refused:
            if not self.state(name):
                raise
            self.remove(name)
            with self._asking():
                self._create(name, spec)
        if dropped := self._dropped_limits(name, spec):
            self.remove(name)
            raise PrepareFailed(
                f"{self.name} cannot enforce {', '.join(dropped)} on this machine, and would run without",
                "remove the limit, or enable its cgroup controller; a rootless engine needs cgroup v2",
            )

    def _dropped_limits(self, name: str, spec: Spec) -> list[str]:
        if not (limits := [limit for key, limit in _LIMITS.items() if spec.get(key) not in _UNLIMITED]):
            return []
        with self._asking():
            kept = self._call("get", f"/containers/{name}/json").json()["HostConfig"]
        return [flag for flag, field in limits if kept.get(field) in _UNLIMITED]

    def start(self, name: str) -> None:
        with self._asking():
            self._call("post", f"/containers/{name}/start")

    def state(self, name: str) -> State | None:
        with self._asking(404, failure=BackendUnavailable):
            state = self._call("get", f"/containers/{name}/json").json()["State"]
            created = state["Status"] in ("created", "configured", "initialized")
            ended = state["Status"] in ("exited", "stopped", "dead", "removing")
            return State(created, ended, state["ExitCode"], state["OOMKilled"])
        return None

    def wait(self, name: str) -> None:
        with self._asking(404, failure=BackendUnavailable):
            self._call("post", f"/containers/{name}/wait", params=self.wait_parameters, timeout=PATIENT)

    def signal(self, name: str, signal: str) -> None:
        try:
            with self._asking(404, 409):
                self._call("post", f"/containers/{name}/kill", params={"signal": signal})
        except Refused as error:
            if (state := self.state(name)) and not state.ended:
                raise BackendUnavailable(error.message) from error

    def remove(self, name: str) -> None:
        """Kills it if need be. Its anonymous volumes go with it."""
        params = {"force": True, "v": True, "volumes": True, "timeout": 0}  # Docker knows only the first two
        try:
            with self._asking(404):
                self._call("delete", f"/containers/{name}", params=params)
        except Refused as error:
            if self.state(name):  # as when an earlier removal is still under way
                raise BackendUnavailable(error.message) from error

    def names(self, prefix: str) -> list[str]:
        with self._asking(failure=BackendUnavailable):
            found = self._call(
                "get", "/containers/json", params={"all": True, "filters": json.dumps({"name": [prefix]})}
            )
            names = (name.lstrip("/") for container in found.json() for name in container["Names"])
            return [name for name in names if name.startswith(prefix)]

    def output(self, name: str) -> str:
        """The end of what the engine caught, which is only what came before the log was opened."""
        with self._asking(404, 500, 501):
            logs = self._call("get", f"/containers/{name}/logs", params={"stdout": True, "stderr": True, "tail": 20})
            return _FRAME_HEADER.sub(b"", logs.content).decode(errors="replace").strip()
        return ""

    def unpack(self, name: str, archive: IO[bytes]) -> None:
        params = {"path": "/", "copyUIDGID": False}  # else the archive's owners give way to the container's user
        with self._asking():
            self._call("put", f"/containers/{name}/archive", params=params, data=archive, timeout=PATIENT)

    def commit(self, name: str, image: str = "", changes: Sequence[str] = ()) -> str:
        """Returns the new image's id."""
        from docker.utils import parse_repository_tag

        repository, tag = parse_repository_tag(image)
        params = {
            "container": name,
            "changes": changes,
            **({"repo": repository, "tag": tag or "latest"} if image else {}),
        }
        with self._asking():
            return str(self._call("post", "/commit", params=params, timeout=PATIENT).json()["Id"])

    @contextmanager
    def _asking(self, *harmless: int, failure: type[TaskAgentError] = Refused) -> Iterator[None]:
        """`failure` is BackendUnavailable for questions whose failure says nothing against the task."""
        try:
            yield
        except (OSError, HTTPError) as error:  # both SDKs raise subclasses of requests' errors
            if not (status := getattr(error, "status_code", None)):
                raise BackendUnavailable(f"{self.name} does not answer at {self.host}", self._access_hint()) from error
            if status not in harmless:
                raise failure(f"{self.name}: {getattr(error, 'explanation', error)}") from error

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
