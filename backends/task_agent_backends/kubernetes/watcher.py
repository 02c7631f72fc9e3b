"""The status of this agent's pods and Jobs in one namespace, from a number of requests that does not grow with them."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.json import decode
from msgspec.structs import replace

from task_agent.backend import BackendUnavailable, Backoff
from task_agent_backends.kubernetes.api import ApiClient, ApiError, api_path
from task_agent_backends.kubernetes.objects import Event, Object, ObjectList

_REFRESH_INTERVAL_S = 5.0


class _WatchEvent(Struct):
    type: str
    object: Raw


class PodWatcher:
    """Pods come from one watch, whose thread ends when no Job is wanted. Jobs and events are listed on demand."""

    def __init__(self, api: ApiClient, namespace: str, selector: str, wake: Callable[[], None]) -> None:
        self.api, self._namespace, self._selector, self.wake = api, namespace, selector, wake
        self._lock = threading.Lock()
        self._wanted: set[str] = set()
        self._watching = self._listed = False
        self._pods: dict[str, dict[str, Object]] = {}  # by their Job's name, and their own
        self.error: str | None = None  # why the watch is down
        self.jobs: dict[str, Object] = {}
        self.warnings: dict[str, str] = {}  # the latest, by the name of a Job or a pod
        self.refreshed_at = -math.inf  # when the calls that gave those two began
        self._tried_at = -math.inf

    def follow_jobs(self, jobs: set[str]) -> None:
        """Set the Jobs whose pods are wanted. A deleted pod is remembered for as long as its Job is among them."""
        with self._lock:
            self._wanted = jobs
            if jobs and not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, daemon=True).start()
            for job in self._pods.keys() - jobs:
                if all(pod.gone for pod in self._pods[job].values()):
                    del self._pods[job]

    def pods_of(self, job: str) -> list[Object] | None:
        """Return a Job's pods, or None until they are known."""
        with self._lock:
            return list(self._pods.get(job, {}).values()) if self._listed else None

    def delete_job(self, job: str) -> None:
        try:
            self.api.call("DELETE", f"{api_path(self._namespace, 'jobs')}/{job}", propagationPolicy="Background")
        except ApiError as error:
            if error.status not in (403, 404):  # what may not be deleted now is left to `sweep`
                raise

    def forget(self, job: str) -> None:
        with self._lock:
            self._wanted = self._wanted - {job}

    def list_jobs(self) -> dict[str, Object]:
        answer = self.api.call("GET", api_path(self._namespace, "jobs"), labelSelector=self._selector)
        return {job.metadata.name: job for job in decode(answer, type=ObjectList[Object]).items}

    def refresh_jobs(self) -> None:
        """Update `jobs` and `warnings`, to explain a missing or stuck pod. Do nothing if that was done a moment ago."""
        if time.monotonic() - self._tried_at < _REFRESH_INTERVAL_S:
            return
        self._tried_at = time.monotonic()
        with suppress(BackendUnavailable):  # the watch reports an outage
            self.jobs, self.refreshed_at = self.list_jobs(), self._tried_at
            path, warnings = api_path(self._namespace, "events"), "type=Warning,reason!=FailedScheduling"
            events = decode(self.api.call("GET", path, fieldSelector=warnings), type=ObjectList[Event]).items
            in_order = sorted(events, key=lambda event: event.last_timestamp or "")
            self.warnings = {event.involved_object.name: event.message for event in in_order}

    def _watch(self) -> None:
        version: str | None = None
        backoff = Backoff(0.5, 15)
        while self._still_wanted():
            try:
                version = self._follow(version or self._list())
                backoff.reset()
            except Exception as error:  # also an answer that is no JSON, as from a proxy: the watch must go on
                expired = isinstance(error, ApiError) and error.status == 410
                version, self.error = None, None if expired else str(error)
                backoff.wait()

    def _still_wanted(self) -> bool:
        with self._lock:
            if not self._wanted:
                self._watching, self._listed, self._pods = False, False, {}
            return self._watching

    def _list(self) -> str:
        answer = self.api.call("GET", api_path(self._namespace, "pods"), labelSelector=self._selector)
        listing = decode(answer, type=ObjectList[Object])
        with self._lock:
            for pod in [pod for pods in self._pods.values() for pod in pods.values()]:
                self._remember(replace(pod, gone=True))  # unless it is listed
            for pod in listing.items:
                self._remember(pod)
            self._listed, self.error = True, None
        self.wake()
        return listing.metadata.resource_version

    def _follow(self, version: str) -> str:
        """Watch from this resource version until the server ends the watch, and return the version to go on from."""
        path = api_path(self._namespace, "pods")
        for text in self.api.watch(path, labelSelector=self._selector, resourceVersion=version):
            change = decode(text, type=_WatchEvent)
            if change.type == "ERROR":
                raise ApiError(410, "the watch has expired")
            pod = decode(change.object, type=Object)
            version = pod.metadata.resource_version
            with self._lock:
                wanted = change.type != "BOOKMARK" and self._remember(replace(pod, gone=change.type == "DELETED"))
            if wanted:
                self.wake()
        return version

    def _remember(self, pod: Object) -> bool:
        """Remember a pod's state, and return whether its Job is wanted."""
        job = pod.metadata.labels.get("job-name", "")
        self._pods.setdefault(job, {})[pod.metadata.name] = pod
        return job in self._wanted
