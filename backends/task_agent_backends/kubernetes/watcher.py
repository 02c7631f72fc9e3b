"""What the cluster says of this agent's pods and Jobs in one namespace, at a cost that their number does not change."""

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
        self._api, self._namespace, self._selector, self._wake = api, namespace, selector, wake
        self._lock = threading.Lock()
        self._wanted: set[str] = set()
        self._watching = False
        self._pods: dict[str, Object] | None = None
        self.trouble = ""
        self.jobs: dict[str, Object] = {}
        self.warnings: dict[str, str] = {}  # the latest, by the name of a Job or a pod
        self.surveyed_at = -math.inf  # when the calls that gave those two began
        self._tried_at = -math.inf

    def pods_of(self, jobs: set[str]) -> dict[str, list[Object]] | None:
        """None until they are known. A deleted pod stays, as it was last seen, for as long as its Job is asked for."""
        with self._lock:
            self._wanted = jobs
            if jobs and not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, daemon=True).start()
            if self._pods is None:
                return None
            self._pods = {name: pod for name, pod in self._pods.items() if not pod.gone or _job_of(pod) in jobs}
            found: dict[str, list[Object]] = {}
            for pod in self._pods.values():
                found.setdefault(_job_of(pod), []).append(pod)
            return found

    def forget(self, job: str) -> None:
        with self._lock:
            self._wanted = self._wanted - {job}

    def list_jobs(self) -> dict[str, Object]:
        answer = self._api.call("GET", path_of(self._namespace, "jobs"), labelSelector=self._selector)
        return {job.metadata.name: job for job in decode(answer, type=Listing[Object]).items}

    def survey(self) -> None:
        """For when a pod is missing or stuck. It does nothing if it was called a moment ago."""
        if time.monotonic() - self._tried_at < _SURVEY_INTERVAL_S:
            return
        self._tried_at = time.monotonic()
        with suppress(BackendUnavailable):  # the watch reports an outage
            self.jobs, self.surveyed_at = self.list_jobs(), self._tried_at
            path, warnings = path_of(self._namespace, "events"), "type=Warning,reason!=FailedScheduling"
            events = decode(self._api.call("GET", path, fieldSelector=warnings), type=Listing[Event]).items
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
                self._watching, self._pods = False, None
            return self._watching

    def _list(self) -> str:
        answer = self._api.call("GET", path_of(self._namespace, "pods"), labelSelector=self._selector)
        listing = decode(answer, type=Listing[Object])
        with self._lock:
            missed = {name: replace(pod, gone=True) for name, pod in (self._pods or {}).items()}
            self._pods, self.trouble = missed | {pod.metadata.name: pod for pod in listing.items}, ""
        self._wake()
        return listing.metadata.resource_version

    def _follow(self, version: str) -> str:
        """Returns the version to go on from."""
        path = path_of(self._namespace, "pods")
        for text in self._api.watch(path, labelSelector=self._selector, resourceVersion=version):
            change = decode(text, type=_Change)
            if change.type == "ERROR":
                raise Refused(410, "the watch has expired")
            pod = decode(change.object, type=Object)
            version = pod.metadata.resource_version
            with self._lock:
                if change.type != "BOOKMARK" and self._pods is not None:
                    self._pods[pod.metadata.name] = replace(pod, gone=change.type == "DELETED")
                concerns_us = _job_of(pod) in self._wanted
            if concerns_us:
                self._wake()
        return version


def _job_of(pod: Object) -> str:
    return pod.metadata.labels.get("job-name", "")
