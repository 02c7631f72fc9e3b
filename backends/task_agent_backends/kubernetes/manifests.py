"""Building the Job and the Secret of an attempt."""

import base64
import hashlib
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from task_agent.backend import Job, walk
from task_agent_backends.images.arguments import Argument
from task_agent_backends.kubernetes.arguments import translate
from task_agent_backends.kubernetes.options import KubernetesOptions
from task_agent_backends.kubernetes.template import Manifest, merge

SIDECAR = "task-agent"
AGENT_LABEL = "task-agent/agent"
ATTEMPT_ANNOTATION = "task-agent/attempt"
# Paths in the pod.
CONTROL = "/task-agent"
POD_SCRIPT = f"{CONTROL}/scripts/pod.sh"
BUNDLE = f"{CONTROL}/bundle"
UV = f"{CONTROL}/uv"
CACHE = "/task-agent-cache"
# Read now, so that an upgrade under a running worker cannot pair old code with a new script.
_POD_SH = Path(__file__).with_name("pod.sh").read_bytes()
_COLLECTION_S = 30  # of a deleted pod's grace period, after the task's own
# CUDA images say `all`, which gives a container that asked for no GPU every one of the node's.
_NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def job_name(agent: str, attempt: str, nonce: str = "") -> str:
    readable = attempt.lower().replace(".", "-")[-40:]
    return f"task-{readable}-{hashlib.sha256(f'{agent} {attempt} {nonce}'.encode()).hexdigest()[:8]}"


def task_container(template: Manifest) -> tuple[Manifest, list[Manifest]]:
    """Return the task's container and the others. It is the one with no name, else `task`, else the first."""
    containers: list[Manifest] = template["spec"]["template"]["spec"].get("containers") or []
    candidates = [container for container in containers if container.get("name") != SIDECAR]
    chosen = min(candidates, key=lambda found: (bool(found.get("name")), found.get("name") != "task"), default={})
    return chosen | {"name": chosen.get("name") or "task"}, [other for other in containers if other is not chosen]


def job_manifest(
    job: Job, agent: str, options: KubernetesOptions, template: Manifest, image: str, arguments: Sequence[Argument]
) -> Manifest:
    """Return the Job.

    Its fields come from these, weakest first: our defaults, the container's arguments, the template, the `resources`
    setting, and what the agent needs.
    """
    name = job_name(agent, job.attempt, job.nonce)
    written, others = task_container(template)
    container, volumes = _apply_arguments(job, merge(written, {"resources": _resources(options)}), arguments)
    mounts, own_volumes = _storage(job, agent, options)
    shared_memory = {"name": "task-agent-shm", "mountPath": "/dev/shm"}  # the usual 64 MB break PyTorch's loaders
    container = merge({"volumeMounts": [shared_memory]}, container)
    container = merge(container, _pod_sh_command("task") | {"image": image, "volumeMounts": mounts})
    _request_gpus(job, options.gpu_resource, container)
    grace_s = math.ceil(job.queue.stop_grace_s)
    sidecar = {key: container[key] for key in ("image", "imagePullPolicy", "securityContext") if key in container} | {
        "env": [_NO_GPUS],
        "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
    }
    sidecar = merge(sidecar, next((other for other in others if other.get("name") == SIDECAR), None))
    sidecar = merge(sidecar, _pod_sh_command("sidecar", str(grace_s)) | {"name": SIDECAR, "volumeMounts": mounts})

    pod = template["spec"]["template"]["spec"]
    defaults = {
        "terminationGracePeriodSeconds": grace_s + _COLLECTION_S,
        "automountServiceAccountToken": None if pod.get("serviceAccountName") else False,
        "volumes": [{"name": shared_memory["name"], "emptyDir": {"medium": "Memory"}}, *volumes],
    }
    pod = merge(merge(defaults, pod), {"restartPolicy": "Never", "volumes": own_volumes})
    pod["containers"] = [container, sidecar, *(other for other in others if other.get("name") != SIDECAR)]
    labels = {AGENT_LABEL: agent, "task-agent/task": job.attempt.partition(".")[0], "task-agent/queue": job.queue.name}
    metadata = {
        "labels": {
            key: re.sub(r"[^\w.-]", "-", value, flags=re.ASCII)[:63].strip("._-") for key, value in labels.items()
        },
        "annotations": {ATTEMPT_ANNOTATION: job.attempt},
    }
    # The rule changes nothing but the Job's reason for failing, which outlives an evicted pod.
    disrupted = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}
    once = {"backoffLimit": 0, "completions": 1, "parallelism": 1, "podFailurePolicy": {"rules": [disrupted]}}
    ours = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, **metadata}}
    manifest: Manifest = merge(template, ours | {"spec": {**once, "template": {"metadata": metadata}}})
    manifest["metadata"].pop("namespace", None)
    manifest["spec"]["template"]["spec"] = pod
    return manifest


def secret_manifest(job: Job, launch_script: str) -> Manifest:
    """Return the Secret, which holds the pod's scripts and the attempt's private files."""
    files = {key: path.read_bytes() for key, path in _private_files(job).items()}
    files |= {"pod.sh": _POD_SH, "launch.sh": os.fsencode(launch_script)}
    data = {key: base64.b64encode(contents).decode() for key, contents in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "immutable": True, "data": data}


def _pod_sh_command(*arguments: str) -> Manifest:
    return {"command": ["sh", POD_SCRIPT], "args": list(arguments), "terminationMessagePolicy": "FallbackToLogsOnError"}


def _resources(options: KubernetesOptions) -> Manifest:
    return {kind: amounts for kind, amounts in msgspec.to_builtins(options.resources).items() if amounts}


def _apply_arguments(
    job: Job, queue_container: Manifest, arguments: Sequence[Argument]
) -> tuple[Manifest, list[Manifest]]:
    """Return the container with the arguments that the queue does not override, and the volumes that they need."""
    asked: Manifest = {}
    volumes = []
    for number, argument in enumerate(arguments):
        fields, needed = translate(argument, f"task-agent-argument-{number}")
        if merge(fields, queue_container) != merge(fields, merge(queue_container, fields)):
            job.setup.say(f"{argument.flag} is not used: the queue sets it")
        else:
            asked = merge(asked, fields)
            volumes += needed
    return merge(asked, queue_container), volumes


def _request_gpus(job: Job, resource: str, container: Manifest) -> None:
    resources = container["resources"] = merge({"limits": {}, "requests": {}}, container.get("resources"))
    if job.gpu_count or job.spec.gpus == 0:  # otherwise the template decides
        for kind in ("limits", "requests"):
            resources[kind] = {name: amount for name, amount in resources[kind].items() if name != resource}
        resources["limits"] |= {resource: job.gpu_count} if job.gpu_count else {}
    if not any("/" in name for name in resources["limits"]) and not resources.get("claims"):
        container["env"] = merge([_NO_GPUS], container.get("env"), "env")


def _private_files(job: Job) -> dict[str, Path]:
    """Return the attempt's private files by their keys in the Secret, which cannot be paths."""
    paths = sorted(entry.path for entry in walk(job.folder.private) if entry.is_file())
    return {f"private-{number}": Path(path) for number, path in enumerate(paths)}


def _storage(job: Job, agent: str, options: KubernetesOptions) -> tuple[list[Manifest], list[Manifest]]:
    """Return the mounts and volumes of both containers. The attempt's folders keep the paths that they have here."""
    folder, secret = job.folder, job_name(agent, job.attempt, job.nonce)
    scripts = [{"key": name, "path": name} for name in ("pod.sh", "launch.sh")]
    private = [{"key": key, "path": str(path.relative_to(folder.private))} for key, path in _private_files(job).items()]
    kept = {"persistentVolumeClaim": {"claimName": options.output_volume}}
    places: dict[str, tuple[str | Path, Manifest]] = {
        "control": (CONTROL, {"emptyDir": {}}),
        "scripts": (os.path.dirname(POD_SCRIPT), {"secret": {"secretName": secret, "items": scripts}}),
        "attempt": (folder.path, {"emptyDir": {}}),
        "tree": (folder.tree, {"emptyDir": {}}),
        "output": (folder.output, kept if options.output_volume else {"emptyDir": {}}),
    }
    if options.cache_volume:
        places["cache"] = (CACHE, {"persistentVolumeClaim": {"claimName": options.cache_volume}})
    if private:
        places["private"] = (folder.private, {"secret": {"secretName": secret, "items": private}})
    mounts = {name: {"name": f"task-agent-{name}", "mountPath": str(path)} for name, (path, _) in places.items()}
    if options.output_volume:
        mounts["output"]["subPath"] = output_on_volume(agent, job)
    return list(mounts.values()), [{"name": f"task-agent-{name}", **source} for name, (_, source) in places.items()]


def output_on_volume(agent: str, job: Job) -> str:
    return f"{agent}/{job.attempt.partition('.')[0]}"
