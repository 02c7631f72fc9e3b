"""Runs tasks in containers on podman, through podman-py's client for its native API.

podman-py's `containers.create` drops empty variables and some limits, and misfiles security options and namespaces,
so the request is written here.
"""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, ClassVar

from podman.api import APIClient
from podman.errors import APIError

from task_agent.backend import InvalidSpec
from task_agent_backends.containers.backend import ContainerBackend
from task_agent_backends.containers.engine import NO_READ_TIMEOUT, TIMEOUT_S, ContainerSpec, Engine, runtime_folder

# Where a key of a spec goes in podman's request, if it has another name there.
_REQUEST_FIELDS = {
    "auto_remove": "remove",
    "cpu_period": "resource_limits.cpu.period",
    "cpu_quota": "resource_limits.cpu.quota",
    "cpu_shares": "resource_limits.cpu.shares",
    "cpuset_cpus": "resource_limits.cpu.cpus",
    "cpuset_mems": "resource_limits.cpu.mems",
    "dns": "dns_server",
    "dns_opt": "dns_option",
    "environment": "env",
    "group_add": "groups",
    "mem_limit": "resource_limits.memory.limit",
    "mem_reservation": "resource_limits.memory.reservation",
    "memswap_limit": "resource_limits.memory.swap",
    "pids_limit": "resource_limits.pids.limit",
    "read_only": "read_only_filesystem",
    "runtime": "oci_runtime",
    "sysctls": "sysctl",
    "use_config_proxy": "httpproxy",
    "working_dir": "work_dir",
}
_NAMESPACES = {
    "ipc_mode": "ipcns",
    "network_mode": "netns",
    "pid_mode": "pidns",
    "userns_mode": "userns",
    "uts_mode": "utsns",
}
_NETWORK_MODES = ("bridge", "container", "default", "host", "none", "ns", "pasta", "private", "slirp4netns")


class Podman(Engine):
    name = "podman"
    SdkError = APIError
    gpu_hint = "install nvidia-container-toolkit, then: nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
    wait_parameters: ClassVar = {"condition": ["stopped", "exited"], "interval": "100ms"}

    @cached_property
    def _api(self) -> Any:
        return APIClient(self.host, timeout=TIMEOUT_S)

    def _default_host(self) -> str:
        folder = runtime_folder() if os.getuid() else "/run"
        return os.environ.get("CONTAINER_HOST") or f"unix://{folder}/podman/podman.sock"

    def _call(self, method: str, path: str, **options: Any) -> Any:
        response = getattr(self._api, method)(path, **options)
        response.raise_for_status()
        return response

    def _version(self) -> str:
        return str(self._call("get", "/_ping").headers["Libpod-Api-Version"])

    def login_files(self) -> list[str]:
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        folders = (f"{runtime_folder()}/containers", f"/run/containers/{os.getuid()}", f"{config}/containers")
        own = [os.environ.get("REGISTRY_AUTH_FILE", ""), *(f"{folder}/auth.json" for folder in folders)]
        return own + super().login_files()

    def _pull(self, name: str, login: dict[str, str] | None) -> Iterator[Any]:
        from docker.auth import encode_header, resolve_repository_name

        # A short name means Docker Hub to whoever wrote the task; podman would want to ask at a terminal.
        params = {"reference": "/".join(resolve_repository_name(name)), "policy": "always"}
        headers = {"X-Registry-Auth": encode_header(login)} if login else {}
        response = self._call(
            "post", "/images/pull", params=params, headers=headers, stream=True, timeout=NO_READ_TIMEOUT
        )
        with closing(response):
            yield from map(json.loads, filter(None, response.iter_lines()))

    def _create(self, name: str, spec: ContainerSpec) -> None:
        gateway = "host-gateway" in spec.get("extra_hosts", {}).values()
        if gateway and tuple(map(int, self._version().split(".")[:2])) < (4, 7):  # it would go into /etc/hosts as it is
            raise InvalidSpec("this podman does not know host-gateway", "use the name host.containers.internal")
        request = json.dumps({"name": name, **_request(spec)})
        self._call("post", "/containers/create", data=request, headers={"Content-Type": "application/json"})


def _request(spec: ContainerSpec) -> dict[str, Any]:
    """Return the body of podman's request to create a container."""
    request: dict[str, Any] = {"command": [], "stop_signal": 15, "httpproxy": True, "systemd": "false"}
    request |= {"healthconfig": {"Test": ["NONE"]}, "devices": [], "mounts": [], "volumes": []}
    if spec.get("memswap_limit") == -1:  # its API refuses that, as smaller than the memory
        spec = {**spec, "memswap_limit": 1 << 62}
    for key, value in spec.items():
        match key:
            case "mounts":
                for kind, source, target, read_only, options in value:
                    modes = ["ro" if read_only else "rw", *options]
                    if kind == "volume":
                        request["volumes"].append({"Name": source, "Dest": target, "Options": modes})
                    else:
                        modes += ["rbind"] if kind == "bind" else []
                        mount = {"type": kind, "source": source or kind, "destination": target, "options": modes}
                        request["mounts"].append(mount)
            case "devices":
                request["devices"] += [{"path": ":".join(d) if d.source.startswith("/") else d.source} for d in value]
            case "gpus":
                request["devices"] += [{"path": f"nvidia.com/gpu={gpu.id}"} for gpu in value]
            case "ports":
                fields = ("host_ip", "host_port", "container_port", "protocol")
                request["portmappings"] = [dict(zip(fields, port, strict=True)) for port in value]
            case "ulimits":  # unsigned here, with the largest number for no limit
                request["r_limits"] = [
                    {"type": n, "soft": soft % 2**64, "hard": hard % 2**64} for n, soft, hard in value
                ]
            case "extra_hosts":
                request["hostadd"] = [f"{name}:{address}" for name, address in value.items()]
            case "security_opt":
                for option in value:
                    _add_security_option(request, option)
            case "network_mode" if value.partition(":")[0] not in _NETWORK_MODES:
                request |= {"netns": {"nsmode": "bridge"}, "Networks": {value: {}}}
            case _ if key in _NAMESPACES:
                mode, _, detail = value.partition(":")
                request[_NAMESPACES[key]] = {"nsmode": "path" if mode == "ns" else mode, "value": detail}
            case _:
                *parents, leaf = _REQUEST_FIELDS.get(key, key).split(".")
                place = request
                for parent in parents:
                    place = place.setdefault(parent, {})
                place[leaf] = value
    return request


def _add_security_option(request: dict[str, Any], option: str) -> None:
    name, _, value = option.partition("=" if "=" in option else ":")
    match name:
        case "label":
            request.setdefault("selinux_opts", []).append(value)
        case "apparmor":
            request["apparmor_profile"] = value
        case "seccomp":
            request["seccomp_profile_path"] = value
        case "no-new-privileges":
            request["no_new_privileges"] = value != "false"
        case _:
            raise InvalidSpec(f"--security-opt {name} is not supported on podman")


class PodmanBackend(ContainerBackend):
    Adapter = Podman
