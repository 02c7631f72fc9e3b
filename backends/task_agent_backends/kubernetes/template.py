"""Reading a queue's pod template, and merging manifests by Kubernetes' own conventions."""

import os
from pathlib import Path
from typing import Any

from task_agent.backend import InvalidConfig

Manifest = dict[str, Any]
# The field by which the items of each list are matched, as in `kubectl patch`. Other lists are replaced.
_MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "hostAliases": "ip",
}


def merge(base: Any, patch: Any, key: str = "") -> Any:
    """Return `base` with `patch` applied. `key` is the name of the field that holds them."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {name: merge(base.get(name), value, name) for name, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list) and key in _MERGE_KEYS:
        field = _MERGE_KEYS[key]
        items = {item.get(field): item for item in base}
        for item in patch:
            # A variable or a volume has one source, so two of the same name cannot be mixed.
            items[item.get(field)] = merge(items.get(item.get(field)), item) if key == "containers" else item
        return list(items.values())
    return base if patch is None else patch


def read_template(written: str | Manifest) -> Manifest:
    """Return a template as a Job, whether it is written as a Job, a Pod, a PodTemplate or a pod's bare spec."""
    found: Any = written
    if isinstance(written, str):
        import yaml

        try:
            documents = yaml.safe_load_all(Path(os.path.expanduser(written)).read_bytes())
            found, *others = [document for document in documents if document is not None] or [None]
        except (OSError, yaml.YAMLError) as error:
            raise InvalidConfig(f"kubernetes.template cannot be read: {error}", "give a YAML file's path") from None
        if others:
            raise InvalidConfig(f"kubernetes.template: {written} holds several objects", "keep only the Pod or Job")
    try:
        job = _as_job(found)
        spec = job["spec"]["template"]["spec"]
        for holder in (spec, *(spec.get("containers") or ())):
            for key in _MERGE_KEYS.keys() & holder.keys():
                if not all(isinstance(item, dict) for item in holder[key] or ()):
                    raise TypeError
    except (AttributeError, KeyError, TypeError):
        raise InvalidConfig("kubernetes.template is no Pod or Job", "docs/kubernetes.md shows one") from None
    shared = [key for key in ("hostPID", "shareProcessNamespace") if spec.get(key)]
    if shared:
        raise InvalidConfig(f"kubernetes.template: {shared[0]} would mix the task's processes with others", "remove it")
    return job


def _as_job(found: Manifest) -> Manifest:
    metadata = {key: value for key, value in (found.get("metadata") or {}).items() if key != "generateName"}
    job: Manifest = {"metadata": {}, "spec": {"template": {"metadata": {}, "spec": {}}}}
    if found.get("kind") == "Job":
        return dict(merge(job, {"metadata": metadata, "spec": found.get("spec")}))
    if found.get("kind", "Pod") not in ("Pod", "PodTemplate"):
        raise TypeError
    pod = found.get("template") or (found if found.keys() & {"kind", "metadata", "spec"} else {"spec": found})
    labelled = {key: value for key, value in (pod.get("metadata") or {}).items() if key in ("labels", "annotations")}
    template = {"metadata": labelled, "spec": pod.get("spec")}
    job_metadata = {"namespace": metadata.get("namespace"), **labelled}
    return dict(merge(job, {"metadata": job_metadata, "spec": {"template": template}}))
