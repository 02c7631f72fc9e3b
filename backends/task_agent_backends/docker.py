"""Runs tasks in containers on Docker, through its SDK."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, create_api_error_from_http_exception
from docker.types import DeviceRequest, Ulimit
from requests import HTTPError

from task_agent.backend import Gpu, InvalidSpec
from task_agent_backends.containers.backend import ContainerBackend
from task_agent_backends.containers.engine import TIMEOUT_S, ContainerSpec, Engine, runtime_folder
from task_agent_backends.images.values import ContainerMount

# The keys of a spec that do not go into Docker's HostConfig.
_CONFIG_KEYS = (
    "image",
    "entrypoint",
    "environment",
    "labels",
    "user",
    "hostname",
    "working_dir",
    "stop_timeout",
    "use_config_proxy",
)


class Docker(Engine):
    name = "docker"
    SdkError = APIError
    gpu_hint = "install nvidia-container-toolkit and restart Docker"

    @cached_property
    def _api(self) -> Any:
        try:
            return docker.APIClient(self.host, timeout=TIMEOUT_S)
        except DockerException as error:
            raise ConnectionError from error

    def _default_host(self) -> str:
        rootless = f"{runtime_folder()}/docker.sock"
        return os.environ.get("DOCKER_HOST") or f"unix://{rootless if os.path.exists(rootless) else '/run/docker.sock'}"

    def _call(self, method: str, path: str, **options: Any) -> Any:
        url = f"{self._api.base_url}/v{self._api.api_version}{path}"
        response = self._api.request(method, url, **{"timeout": TIMEOUT_S, **options})
        if not response.ok:
            create_api_error_from_http_exception(HTTPError(response=response))  # raises it
        return response

    def shares_loopback(self) -> bool:
        with self._translating_errors():
            return "name=rootless" not in (self._api.info()["SecurityOptions"] or ())

    def _version(self) -> str:
        return str(self._api.version()["Version"])

    def _pull(self, name: str, login: dict[str, str] | None) -> Iterator[Any]:
        yield from self._api.pull(name, stream=True, decode=True, auth_config=login or {})

    def _create(self, name: str, spec: ContainerSpec) -> None:
        for flag in ("userns", "uts"):
            mode = spec.get(f"{flag}_mode", "host")
            if mode != "host":
                raise InvalidSpec(f"--{flag}={mode} is not supported on Docker", f"write --{flag}=host, or omit it")
        host = dict(spec)
        config = {key: host.pop(key) for key in _CONFIG_KEYS if key in host}
        ports: dict[str, list[tuple[str, int | None]]] = {}
        for port in host.pop("ports", ()):
            ports.setdefault(f"{port.container}/{port.protocol}", []).append((port.address, port.host))
        devices = host.pop("devices", ())
        nodes = [":".join(device) for device in devices if device.source.startswith("/")]
        requests = []
        named = [device.source for device in devices if not device.source.startswith("/")]
        if named:
            if int(self._version().partition(".")[0]) < 25:
                raise InvalidSpec(f"the device {named[0]} needs CDI, which Docker has from version 25")
            requests.append(DeviceRequest(driver="cdi", device_ids=named))
        gpus = host.pop("gpus", ())
        if gpus:
            requests.append(DeviceRequest(device_ids=[gpu.uuid or gpu.id for gpu in gpus], capabilities=[["gpu"]]))
            nodes += _device_nodes(gpus)
        host |= _mounts(host.pop("mounts", ()))
        host["ulimits"] = [Ulimit(**limit._asdict()) for limit in host.get("ulimits", ())]
        host["security_opt"] = [_with_profile(option) for option in host.get("security_opt", ())]
        self._api.create_container(
            **config,
            name=name,
            stop_signal="SIGTERM",
            healthcheck={"test": ["NONE"]},
            ports=[tuple(port.split("/")) for port in ports],
            host_config=self._api.create_host_config(
                **host, init=False, port_bindings=ports, devices=nodes, device_requests=requests
            ),
        )


def _mounts(mounts: Sequence[ContainerMount]) -> dict[str, Any]:
    """Sort mounts into Docker's three forms. Only `binds` takes options, and only `mounts` a path with a colon."""
    forms: dict[str, Any] = {"tmpfs": {}, "binds": [], "mounts": []}
    for kind, source, target, read_only, options in mounts:
        modes = ",".join(("ro" if read_only else "rw", *options))
        if kind == "tmpfs":
            forms["tmpfs"][target] = modes
        elif options:
            forms["binds"].append(f"{source}:{target}:{modes}")
        else:
            forms["mounts"].append(docker.types.Mount(target, source, kind, read_only))
    return forms


def _with_profile(option: str) -> str:
    """Replace the path of a seccomp profile with its text, which is what the API takes."""
    match = re.fullmatch(r"seccomp[=:](/.*)", option)
    if not match:
        return option
    try:
        return f"seccomp={Path(match[1]).read_text()}"
    except (OSError, UnicodeError) as error:
        raise InvalidSpec(f"the seccomp profile cannot be read: {error}") from None


def _device_nodes(gpus: Sequence[Gpu], root: Path = Path("/")) -> list[str]:
    """Return the GPUs' device nodes. Unless Docker knows them, `systemctl daemon-reload` revokes them."""
    nodes = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
    for information in root.glob("proc/driver/nvidia/gpus/*/information"):
        facts = dict(re.findall(r"^(.+?):\s*(\S+)", information.read_text(), re.MULTILINE))
        if facts.get("GPU UUID") in [gpu.uuid for gpu in gpus]:
            nodes.append(f"nvidia{facts['Device Minor']}")
    return [f"/dev/{node}" for node in nodes if (root / "dev" / node).exists()]


class DockerBackend(ContainerBackend):
    Adapter = Docker
