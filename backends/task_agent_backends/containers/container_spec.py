"""Building a `ContainerSpec` from a container's arguments and its launch: limits, network, GPUs and mounts."""

import os
from collections.abc import Sequence
from pathlib import Path

from task_agent.backend import InvalidSpec, Job, LaunchSpec, Paths, PrepareFailed
from task_agent_backends.containers.engine import ContainerSpec, Engine
from task_agent_backends.containers.options import EngineOptions
from task_agent_backends.images.arguments import Argument, by_key
from task_agent_backends.images.network import first_loopback_url
from task_agent_backends.images.policy import Policy
from task_agent_backends.images.values import ContainerMount, Device

_CPU_PERIOD_US = 100_000


def from_arguments(arguments: Sequence[Argument], job: Job, options: EngineOptions) -> ContainerSpec:
    """Return the arguments in the one form that both engines accept."""
    spec = {"mounts": [], **by_key(arguments)}
    for key in ("labels", "extra_hosts", "sysctls"):
        spec[key] = dict(spec.get(key, ()))
    spec["ports"] = [port for ports in spec.get("ports", ()) for port in ports]
    if spec["ports"] and spec.get("network_mode") == "host":
        job.setup.say("--publish has no effect: on the machine's network a port keeps its own number")
        spec["ports"] = []
    spec["ulimits"] = list({limit.name: limit for limit in spec.get("ulimits", ())}.values())
    cpus = spec.pop("cpus", None)
    if cpus:
        spec |= {"cpu_period": _CPU_PERIOD_US, "cpu_quota": round(cpus * _CPU_PERIOD_US)}
    if spec.get("ipc_mode", "private") in ("private", "shareable"):
        # As much as the machine's own /dev/shm. The engines' 64 MiB ends a PyTorch data loader with a bus error.
        spec.setdefault("shm_size", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    else:
        spec.pop("shm_size", None)
    for mount in spec["mounts"]:
        if mount.kind == "bind" and not options.host_paths and not _may_exist(mount.source):
            raise InvalidSpec(f"{mount.source} cannot be mounted: it does not exist", "make it, or correct the path")
    return spec


def _may_exist(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)  # the engine may see what the agent's user may not
    return True


def add_launch(spec: ContainerSpec, launch: LaunchSpec, job: Job, options: EngineOptions) -> None:
    """Add the launch's variables, grace period and GPUs to a spec, and the labels that the task's source asks for."""
    spec |= {"environment": launch.variables, "stop_timeout": round(launch.stop_grace_s)}
    for label, name in job.conventions.container_labels.items():
        if name in launch.variables:
            spec["labels"][label] = launch.variables[name]
    if options.gpus_through == "auto":
        spec["gpus"] = launch.gpus
    elif options.gpus_through == "cdi":
        gpus = (Device(f"nvidia.com/gpu={gpu.id}", "", "") for gpu in launch.gpus)
        spec["devices"] = [*spec.get("devices", ()), *gpus]


def make_server_reachable(spec: ContainerSpec, engine: Engine, job: Job) -> None:
    """Put the container on the host's network if the task's server is on localhost, or raise if that cannot be done.

    A container has its own loopback interface, on which a client would retry for ever.
    """
    address = first_loopback_url(job.server_urls(spec["environment"]))
    if not address:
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


def external_mounts(launch: LaunchSpec, policy: Policy, paths: Paths) -> list[ContainerMount]:
    """Return the mounts for `--link` and `--in-place`, read-only where the policy allows no more."""
    # Where only the agent's own user can submit, that user could as well start the container by hand.
    single_user = bool(launch.external_paths) and not paths.run.stat().st_mode & 0o077
    mounts = []
    for path in map(str, launch.external_paths):
        source, read_only = os.path.realpath(path), False
        if paths.internal.resolve().is_relative_to(source) or Path(source).is_relative_to(paths.internal.resolve()):
            raise InvalidSpec(f"{path} cannot be mounted: it holds the agent's own records", "use a folder below it")
        if not single_user:
            try:
                source = policy.allowed_path(path, read_only)
            except InvalidSpec:
                source, read_only = policy.allowed_path(path, read_only=True), True
        mounts.append(ContainerMount("bind", source, path, read_only))
    return mounts
