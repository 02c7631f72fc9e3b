"""This agent's pods and Jobs in one namespace, known at a cost that their number does not change."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.json import decode
from msgspec.structs import replace

from task_agent.backend import BackendUnavailable
from task_agent_backends.kubernetes.api import Api, Refused, path_of
from task_agent_backends.kubernetes.objects import Event, Listing, Object

_SURVEY_INTERVAL_S = 5.0


class _Change(Struct):
    type: str
    object: Raw


class Watcher:
    """Pods come from one watch, whose thread ends when no Job is wanted. Jobs and events are listed on demand."""

    def __init__(self, api: Api, namespace: str, selector: str, wake: Callable[[], None]) -> None:
        self.api, self._namespace, self._selector, self.wake = api, namespace, selector, wake
        self._lock = threading.Lock()
        self._wanted: set[str] = set()
        self._watching = self._listed = False
        self._pods: dict[str, dict[str, Object]] = {}  # by their Job's name, and their own
        self.trouble = ""
        self.jobs: dict[str, Object] = {}
        self.warnings: dict[str, str] = {}  # the latest, by the name of a Job or a pod
        self.surveyed_at = -math.inf  # when the calls that gave those two began
        self._tried_at = -math.inf

    def want(self, jobs: set[str]) -> None:
        """A deleted pod stays, as it was last seen, for as long as its Job is wanted."""
        with self._lock:
            self._wanted = jobs
            if jobs and not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, daemon=True).start()
            for job in self._pods.keys() - jobs:
                if all(pod.gone for pod in self._pods[job].values()):
                    del self._pods[job]

    def pods_of(self, job: str) -> list[Object] | None:
        """None until they are known."""
        with self._lock:
            return list(self._pods.get(job, {}).values()) if self._listed else None

    def delete_job(self, job: str) -> None:
        try:
            self.api.call("DELETE", f"{path_of(self._namespace, 'jobs')}/{job}", propagationPolicy="Background")
        except Refused as error:
            if error.status not in (403, 404):  # what may not be deleted now is left to `sweep`
                raise

    def forget(self, job: str) -> None:
        with self._lock:
            self._wanted = self._wanted - {job}

    def list_jobs(self) -> dict[str, Object]:
        answer = self.api.call("GET", path_of(self._namespace, "jobs"), labelSelector=self._selector)
        return {job.metadata.name: job for job in decode(answer, type=Listing[Object]).items}

    def survey(self) -> None:
        """For when a pod is missing or stuck. It does nothing if it was called a moment ago."""
        if time.monotonic() - self._tried_at < _SURVEY_INTERVAL_S:
            return
        self._tried_at = time.monotonic()
        with suppress(BackendUnavailable):  # the watch reports an outage
            self.jobs, self.surveyed_at = self.list_jobs(), self._tried_at
            path, warnings = path_of(self._namespace, "events"), "type=Warning,reason!=FailedScheduling"
            events = decode(self.api.call("GET", path, fieldSelector=warnings), type=Listing[Event]).items
            in_order = sorted(events, key=lambda event: event.last_timestamp or "")
            self.warnings = {event.involved_object.name: event.message for event in in_order}

    def _watch(self) -> None:
        version, pause_s = "", 0.5
        while self._still_wanted():
            try:
                version = self._follow(version or self._list())
                pause_s = 0.5
            except Exception as error:  # also an answer that is no JSON, as from a proxy: the watch must go on
                expired = isinstance(error, Refused) and error.status == 410
                version, self.trouble = "", "" if expired else str(error)
                time.sleep(pause_s)
                pause_s = min(pause_s * 2, 15)

    def _still_wanted(self) -> bool:
        with self._lock:
            if not self._wanted:
                self._watching, self._listed, self._pods = False, False, {}
            return self._watching

    def _list(self) -> str:
        answer = self.api.call("GET", path_of(self._namespace, "pods"), labelSelector=self._selector)
        listing = decode(answer, type=Listing[Object])
        with self._lock:
            for pod in [pod for pods in self._pods.values() for pod in pods.values()]:
                self._note(replace(pod, gone=True))  # unless it is listed
            for pod in listing.items:
                self._note(pod)
            self._listed, self.trouble = True, ""
        self.wake()
        return listing.metadata.resource_version

    def _follow(self, version: str) -> str:
        """Returns the version to go on from."""
        path = path_of(self._namespace, "pods")
        for text in self.api.watch(path, labelSelector=self._selector, resourceVersion=version):
            change = decode(text, type=_Change)
            if change.type == "ERROR":
                raise Refused(410, "the watch has expired")
            pod = decode(change.object, type=Object)
            version = pod.metadata.resource_version
            with self._lock:
                wanted = change.type != "BOOKMARK" and self._note(replace(pod, gone=change.type == "DELETED"))
            if wanted:
                self.wake()
        return version

    def _note(self, pod: Object) -> bool:
        """Returns whether its Job is wanted."""
        job = pod.metadata.labels.get("job-name", "")
        self._pods.setdefault(job, {})[pod.metadata.name] = pod
        return job in self._wanted
