"""The `kubernetes` backend."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from task_agent import envs
from task_agent.backend import (
    Backend,
    BackendContext,
    Check,
    GpuNumbering,
    Handle,
    Job,
    Launch,
    Lost,
    PrepareFailed,
    Status,
    TaskAgentError,
    remove_tree,
    secrets_in,
)
from task_agent_backends.images.network import first_loopback_url
from task_agent_backends.images.policy import Policy, mask_variables
from task_agent_backends.kubernetes import manifests
from task_agent_backends.kubernetes.api import ApiClient, ApiError, api_path
from task_agent_backends.kubernetes.launch_script import launch_script
from task_agent_backends.kubernetes.options import KubernetesOptions
from task_agent_backends.kubernetes.record import PodRecord, PodStage
from task_agent_backends.kubernetes.template import Manifest, read_template
from task_agent_backends.kubernetes.tracker import PodTracker
from task_agent_backends.kubernetes.watcher import PodWatcher

# As packaging/kubernetes/access.yaml grants them. Events are left out: the agent can do without.
_PERMISSIONS = (
    *("create jobs", "list jobs", "delete jobs"),
    *("list pods", "watch pods"),
    *("get pods/exec", "create pods/exec"),
    "create secrets",
)


class PreparedPod(NamedTuple):
    record: PodRecord
    job: Manifest
    secret: Manifest


class KubernetesBackend(Backend[KubernetesOptions, PreparedPod]):
    Options = KubernetesOptions
    runs_images = True
    places_tasks = True
    runs_on_host = False
    place_keys = ("kubeconfig", "context", "namespace")
    poll_s = 1.0  # asks the cluster nothing: a watch keeps the pods' status, and wakes the worker

    def __init__(self, options: KubernetesOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self._api = ApiClient(options)
        self._watchers: dict[str, PodWatcher] = {}
        self._trackers: dict[str, PodTracker] = {}

    def probe(self, thorough: bool = False) -> list[Check]:
        try:
            namespace = self._namespace(read_template(self.options.template))
            lacking = [permission for permission in _PERMISSIONS if not self._is_allowed(namespace, permission)]
        except TaskAgentError as error:
            return [Check("Kubernetes", False, error.message, error.hint)]
        if lacking:
            fix = "set kubernetes.namespace, or give this login the Role of packaging/kubernetes/access.yaml"
            return [Check("Kubernetes", False, f"in the namespace {namespace}, it may not {', '.join(lacking)}", fix)]
        return [Check("Kubernetes", True, f"{self._api.login.configuration.host}, namespace {namespace}")]

    def prepare(self, job: Job) -> PreparedPod:
        setup, agent = job.setup, self.context.agent_id
        template = read_template(self.options.template)
        container, _ = manifests.task_container(template)
        options = replace(self.options, image=self.options.image or container.get("image") or "")
        host_environment = job.inherited | job.queue.environment
        choice = Policy(options, "kubernetes", host_environment, setup.say, os.path.normpath).choose(job.spec.container)
        cache = {"TASK_AGENT_ENV_CACHE": manifests.CACHE} if options.cache_volume else {}
        launch = job.compose(
            Launch(job.spec.command.argv("python"), cache),
            base={},
            defaults=choice.variables,
            numbering=GpuNumbering.CLUSTER,
        )
        mask_variables(setup, options, choice, launch.variables)
        setup.secret(*secrets_in(container))
        manifest = manifests.job_manifest(job, agent, options, template, choice.image, choice.arguments)
        address = first_loopback_url(job.server_urls(launch.variables))
        if address:
            setup.say(f"the task itself cannot reach the server at {address}: a pod's localhost is its own")

        bundle = job.folder.scratch / "bundle"
        remove_tree(bundle)
        job.folder.scratch.mkdir(mode=0o700, exist_ok=True)
        bundle.mkdir()
        script = launch_script(job, launch, choice.scripts, bundle)
        record = PodRecord(
            namespace=self._namespace(template),
            job=manifest["metadata"]["name"],
            container=container["name"],
            with_uv=envs.write_bundle(job, bundle, image=True, gpus=launch.gpu_count > 0),
            carries_output=not options.output_volume,
            pull_timeout_s=options.pull_timeout_s,
            setup_timeout_s=job.queue.setup_timeout_s,
        )
        setup.record(image=choice.image)
        setup.say(f"Job {record.job} in the namespace {record.namespace}, with the image {choice.image}")
        if options.output_volume:
            setup.say(f"its output stays on {options.output_volume}, in {manifests.output_on_volume(agent, job)}")
        return PreparedPod(record, manifest, manifests.secret_manifest(job, script))

    def start(self, job: Job, prepared: PreparedPod) -> Handle:
        if handle := self.find(job.attempt):
            return handle
        self.destroy(job.attempt)  # an earlier try's Job that got no Secret would hold its GPUs for ever
        record = prepared.record
        record.write(job.folder.scratch)  # first, so that `destroy` knows where to look
        uid = self._create(record.namespace, "jobs", prepared.job)
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": record.job, "uid": uid}
        metadata = {"name": record.job, "labels": prepared.job["metadata"]["labels"], "ownerReferences": [owner]}
        self._create(record.namespace, "secrets", prepared.secret | {"metadata": metadata})
        dataclasses.replace(record, stage=PodStage.WAITING).write(job.folder.scratch)
        return Handle(self.context.name, job.attempt)

    def find(self, attempt: str) -> Handle | None:
        # A pod runs nothing until it is given the code, so the local record is enough.
        scratch = self.context.folder(attempt).scratch
        record = PodRecord.read(scratch)
        may_have_run = record.stage > PodStage.CREATING if record else PodRecord.exists(scratch)
        return Handle(self.context.name, attempt) if may_have_run else None

    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        trackers = {handle.attempt: self._tracker(handle.attempt) for handle in handles}
        records = [tracker.record for tracker in list(self._trackers.values())]
        for namespace, watcher in list(self._watchers.items()):
            watcher.follow_jobs({record.job for record in records if record.namespace == namespace})
        return [tracker.advance() if tracker else self._give_up(attempt) for attempt, tracker in trackers.items()]

    def stop(self, handle: Handle, grace_s: float) -> None:
        if tracker := self._tracker(handle.attempt):
            tracker.stop(kill=not grace_s)

    def destroy(self, attempt: str) -> None:
        if record := PodRecord.read(self.context.folder(attempt).scratch):
            self._watcher(record.namespace).delete_job(record.job)
            self._watcher(record.namespace).forget(record.job)
        self._trackers.pop(attempt, None)

    def sweep(self, live: Callable[[str], bool]) -> None:
        watcher = self._watcher(self._namespace(read_template(self.options.template)))
        for name, job in watcher.list_jobs().items():
            attempt = job.metadata.annotations.get(manifests.ATTEMPT_ANNOTATION)
            if attempt and not live(attempt):
                watcher.delete_job(name)

    def _give_up(self, attempt: str) -> Lost:
        """Delete the Job of an attempt that has no record, since its pod cannot be followed."""
        self.sweep(lambda other: other != attempt)
        return Lost("its record is damaged or gone, so its Job was deleted")

    def _namespace(self, template: Manifest) -> str:
        return self.options.namespace or template["metadata"].get("namespace") or self._api.login.namespace

    def _is_allowed(self, namespace: str, permission: str) -> bool:
        verb, target = permission.split()
        resource, _, subresource = target.partition("/")
        action = {"namespace": namespace, "verb": verb, "resource": resource, "subresource": subresource}
        action["group"] = "batch" if resource == "jobs" else ""
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        answer = self._api.call("POST", path, {"spec": {"resourceAttributes": action}})
        return bool(json.loads(answer)["status"]["allowed"])

    def _create(self, namespace: str, kind: str, manifest: Manifest) -> str:
        """Create an object, and return its uid."""
        try:
            # Strict: a misspelt field of the template would otherwise be dropped silently.
            answer = self._api.call("POST", api_path(namespace, kind), manifest, fieldValidation="Strict")
        except ApiError as error:
            if error.final:
                raise PrepareFailed(error.message, "check the queue's kubernetes section and its template") from error
            raise
        return str(json.loads(answer)["metadata"]["uid"])

    def _watcher(self, namespace: str) -> PodWatcher:
        selector = f"{manifests.AGENT_LABEL}={self.context.agent_id}"
        return self._watchers.setdefault(namespace, PodWatcher(self._api, namespace, selector, self.context.wake))

    def _tracker(self, attempt: str) -> PodTracker | None:
        folder = self.context.folder(attempt)
        record = None if attempt in self._trackers else PodRecord.read(folder.scratch)
        if record:
            self._trackers[attempt] = PodTracker(record, folder, self._watcher(record.namespace))
        return self._trackers.get(attempt)
