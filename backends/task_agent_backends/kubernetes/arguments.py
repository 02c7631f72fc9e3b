"""Translating `docker run` arguments into fields of a pod."""

import re

from task_agent.backend import InvalidSpec
from task_agent_backends.images.arguments import FLAGS, Argument
from task_agent_backends.images.values import ContainerMount
from task_agent_backends.kubernetes.template import Manifest

_PULL_POLICIES = {"always": "Always", "missing": "IfNotPresent", "never": "Never"}
SUPPORTED = "--env, --env-file, --memory, --cpus, --shm-size, --ipc=host, --volume, --mount, --tmpfs, --user, --pull"


def translate(argument: Argument, volume: str) -> tuple[Manifest, list[Manifest]]:
    """Return an argument's fields in the task's container, and the volumes that they need, named `volume`."""
    match argument.flag, argument.value:
        case flag, _ if flag == "--env" or not FLAGS[flag].key:
            return {}, []  # variables travel in the Secret
        case "--ipc", "host" | "private" | "shareable":
            return {}, []  # it is given for the sake of a large /dev/shm, which every pod gets
        case "--memory", size if size > 0:
            return {"resources": {"limits": {"memory": str(size)}}}, []
        case "--cpus", cpus if cpus > 0:
            return {"resources": {"limits": {"cpu": f"{round(cpus * 1000)}m"}}}, []
        case "--pull", policy:
            return {"imagePullPolicy": _PULL_POLICIES[policy]}, []
        case "--user", user if numbers := re.fullmatch(r"(\d+)(?::(\d+))?", user, re.ASCII):
            ids = zip(("runAsUser", "runAsGroup"), numbers.groups(), strict=True)
            return {"securityContext": {key: int(number) for key, number in ids if number}}, []
        case "--shm-size", size if size > 0:
            return _mounted(ContainerMount("tmpfs", "", "/dev/shm", options=(f"size={size}",)), volume)
        case _, ContainerMount() as mount if all(
            re.fullmatch(r"size=\d+[kmg]?|exec", option) for option in mount.options
        ):
            return _mounted(mount, volume)
    raise InvalidSpec(
        f"the container argument {argument} has no meaning in a pod",
        f"remove it, and use the queue's kubernetes.template instead; these do carry over: {SUPPORTED}",
    )


def _mounted(mount: ContainerMount, name: str) -> tuple[Manifest, list[Manifest]]:
    source: Manifest = {"emptyDir": {}}
    if mount.kind == "bind":
        source = {"hostPath": {"path": mount.source}}
    elif mount.source:
        source = {"persistentVolumeClaim": {"claimName": mount.source}}
    elif mount.kind == "tmpfs":
        source = {"emptyDir": {"medium": "Memory"}}
        size = re.search(r"size=(\d+)([kmg]?)", ",".join(mount.options))
        if size:
            source["emptyDir"]["sizeLimit"] = size[1] + (size[2] and f"{size[2].upper()}i")
    place = {"name": name, "mountPath": mount.target, "readOnly": mount.read_only}
    return {"volumeMounts": [place]}, [{"name": name, **source}]
