"""What a task finds around it in its container: variables, network, GPUs and mounts."""

import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from task_agent.backend import InvalidSpec, Job, PrepareFailed
from task_agent.model.attempt import Gpu
from task_agent.model.secrets import secrets_in
from task_agent.model.task import InPlace
from task_agent.node.paths import Paths
from task_agent_backends.containers.arguments import Argument, by_key
from task_agent_backends.containers.engine import Engine, Image, Spec
from task_agent_backends.containers.options import EngineOptions
from task_agent_backends.containers.policy import Choice, Policy
from task_agent_backends.containers.values import Device, Mount

_LOOPBACK = re.compile(r"(.*\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
_SSH_SOCKET = "/run/ssh-agent.sock"
_CPU_PERIOD_US = 100_000


def from_arguments(choice: Choice, job: Job, options: EngineOptions, inherited: Mapping[str, str]) -> Spec:
    """All of a container that does not depend on its image."""
    spec = _settings(choice.arguments, job.setup.say)
    for mount in spec["mounts"]:
        if mount.kind == "bind" and not options.host_paths and not _exists(mount.source):
            raise InvalidSpec(f"{mount.source} cannot be mounted: it does not exist", "make it, or correct the path")

    given = spec["environment"]
    # A task's own variables win over -e. Those that its source set may need correcting for the container.
    conventions = job.conventions
    names = (name for name in job.spec.environment if not name.startswith(conventions.overridable_prefixes))
    own = {name: job.environment[name] for name in names}
    variables = {**job.environment, **given, **own, **_gpu_variables(job.gpus, spec.get("privileged", False))}
    if "PYTHONPATH" in given:
        variables["PYTHONPATH"] = join_paths(job.environment.get("PYTHONPATH"), given["PYTHONPATH"])
    if options.forward_ssh_agent:
        if not os.path.exists(agent := inherited.get("SSH_AUTH_SOCK", "")):
            raise PrepareFailed("forward_ssh_agent is set, but the daemon's SSH_AUTH_SOCK names no socket")
        spec["mounts"].append(Mount("bind", agent, _SSH_SOCKET))
        variables["SSH_AUTH_SOCK"] = _SSH_SOCKET
    if conventions.image_variable:
        variables[conventions.image_variable] = choice.image
    spec["labels"] |= {
        label: variables[name] for label, name in conventions.container_labels.items() if name in variables
    }
    job.setup.secret(*secrets_in(given), *(variables.get(name, "") for name in options.hide_variables))
    spec |= {"environment": variables, "stop_timeout": round(job.queue.stop_grace_s)}

    if options.gpus_through == "auto":
        spec["gpus"] = job.gpus
    elif options.gpus_through == "cdi":
        spec["devices"] = [*spec.get("devices", ()), *(Device(f"nvidia.com/gpu={gpu.id}", "", "") for gpu in job.gpus)]
    return spec


def _settings(arguments: Sequence[Argument], say: Callable[[str], None]) -> Spec:
    """The arguments in the one form that both engines accept."""
    spec = {"mounts": [], **by_key(arguments)}
    for key in ("environment", "labels", "extra_hosts", "sysctls"):
        spec[key] = dict(spec.get(key, ()))
    spec["ports"] = [port for ports in spec.get("ports", ()) for port in ports]
    if spec["ports"] and spec.get("network_mode") == "host":
        say("--publish has no effect: on the machine's network a port keeps its own number")
        spec["ports"] = []
    spec["ulimits"] = list({limit.name: limit for limit in spec.get("ulimits", ())}.values())
    if cpus := spec.pop("cpus", None):
        spec |= {"cpu_period": _CPU_PERIOD_US, "cpu_quota": round(cpus * _CPU_PERIOD_US)}
    if spec.get("ipc_mode", "private") in ("private", "shareable"):
        # As much as the machine's own /dev/shm. The engines' 64 MiB ends a PyTorch data loader with a bus error.
        spec.setdefault("shm_size", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    else:
        spec.pop("shm_size", None)
    return spec


def _exists(path: str) -> bool:
    """The engine may see what the agent's user may not."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _gpu_variables(gpus: Sequence[Gpu], sees_all: bool) -> dict[str, str]:
    """CUDA numbers the GPUs that a container was given from 0; a privileged one has all of the machine's."""
    inside = [gpu.cuda_name for gpu in gpus] if sees_all else map(str, range(len(gpus)))
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(inside),
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpu.uuid or gpu.id for gpu in gpus) or "none",  # CUDA's images say "all"
    }


def join_paths(*paths: str | None) -> str:
    return ":".join(filter(None, paths))


def reach_server(spec: Spec, engine: Engine, job: Job) -> None:
    """A container has a loopback of its own, where a client would retry for ever. Only the host's network helps."""
    if not (address := loopback_server(job.conventions.servers(spec["environment"]))):
        return
    network = spec.get("network_mode")
    if network == "none":
        job.setup.say(f"the container has no network, so the task itself cannot reach {address}")
    elif (network == "host" or (not network and not spec["ports"])) and engine.shares_loopback():
        if not network:
            job.setup.say(f"the container uses this machine's network, since the server is at {address}")
        spec["network_mode"] = "host"
    elif not str(network).startswith("container:"):
        raise PrepareFailed(
            f"the server at {address} is unreachable from the container, whose localhost is its own",
            "name the server by an address that containers can reach, or leave out --network and --publish",
        )


def loopback_server(addresses: Sequence[str]) -> str | None:
    for address in addresses:
        try:
            host = urlsplit(address).hostname or ""
            if _LOOPBACK.fullmatch(socket.gethostbyname(host) if host == socket.gethostname().lower() else host):
                return address
        except (ValueError, OSError):
            continue
    return None


def users_folders(job: Job, policy: Policy, paths: Paths) -> list[Mount]:
    """The folder of a task that runs in place, and what its links lead to."""
    wanted = [*job.spec.linked, *([str(job.root)] if isinstance(job.spec.code, InPlace) else [])]
    # Where only the agent's own user can submit, that user could as well start the container by hand.
    personal = bool(wanted) and not paths.run.stat().st_mode & 0o077
    mounts = []
    for path in wanted:
        source, read_only = os.path.realpath(path), False
        if paths.internal.resolve().is_relative_to(source) or Path(source).is_relative_to(paths.internal.resolve()):
            raise InvalidSpec(f"{path} cannot be mounted: it holds the agent's own records", "use a folder below it")
        if not personal:
            try:
                source = policy.allowed_path(path, read_only)
            except InvalidSpec:
                source, read_only = policy.allowed_path(path, read_only=True), True
        mounts.append(Mount("bind", source, path, read_only))
    return mounts


def with_image(spec: Spec, image: Image) -> Spec:
    """The image's PYTHONPATH is kept, after the task's."""
    path = join_paths(spec["environment"].get("PYTHONPATH"), image.environment.get("PYTHONPATH"))
    return {**spec, "image": image.id, "environment": {**spec["environment"], **({"PYTHONPATH": path} if path else {})}}
