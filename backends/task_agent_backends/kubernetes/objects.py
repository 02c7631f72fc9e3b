"""The few fields of Kubernetes' objects that the backend reads."""

import time
from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Struct

ItemT = TypeVar("ItemT")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


class _Fields(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Fields, frozen=True):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _WithReason(_Fields, frozen=True):
    reason: str = ""
    message: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.reason, self.message.strip())))


class Condition(_WithReason, frozen=True):
    type: str = ""
    status: str = ""


class StateDetail(_WithReason, frozen=True):
    exit_code: int | None = None
    finished_at: datetime | None = None


class ContainerStates(_Fields, frozen=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(_Fields, frozen=True, rename={"image_id": "imageID"}):
    name: str = ""
    image_id: str = ""
    state: ContainerStates = ContainerStates()


class ObjectStatus(_WithReason, frozen=True):
    phase: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Object(_Fields, frozen=True):
    """A Job or a pod."""

    metadata: Metadata = Metadata()
    status: ObjectStatus = ObjectStatus()
    gone: bool = False  # not Kubernetes' field: the object has been removed, and this is its last state

    @property
    def finished(self) -> bool:
        return self.gone or self.status.phase in ("Failed", "Succeeded")

    @property
    def deleted(self) -> bool:
        return self.gone or bool(self.metadata.deletion_timestamp)

    @property
    def containers(self) -> tuple[ContainerStatus, ...]:
        return self.status.init_container_statuses + self.status.container_statuses

    @property
    def why_waiting(self) -> str | None:
        """Why the pod has not started, if the pod itself says."""
        details = (self.condition("PodScheduled", "False"), *(found.state.waiting for found in self.containers))
        return next((str(detail) for detail in details if detail and detail.message), None)

    @property
    def pull_error(self) -> str | None:
        details = (found.state.waiting for found in self.containers)
        errors = (str(detail) for detail in details if detail and detail.reason in _PULL_ERRORS)
        # "QPS exceeded" is only the kubelet's pacing.
        return next((error for error in errors if "QPS exceeded" not in error), None)

    def runs(self, *containers: str) -> bool:
        return not (self.finished or self.deleted) and all(self.container(name).state.running for name in containers)

    def ended_at(self, container: str) -> float | None:
        """Return when a container ended, if that was a while ago: the time is coarse, and by the node's clock."""
        end = self.container(container).state.terminated
        at = end and end.finished_at and end.finished_at.timestamp()
        return at if at and at < time.time() - 10 else None

    def condition(self, kind: str, status: str = "True") -> Condition | None:
        return next((found for found in self.status.conditions if (found.type, found.status) == (kind, status)), None)

    def container(self, name: str) -> ContainerStatus:
        return next((found for found in self.containers if found.name == name), ContainerStatus())


class Event(_Fields, frozen=True):
    involved_object: Metadata = Metadata()
    message: str = ""
    last_timestamp: str | None = None


class ObjectList(_Fields, Generic[ItemT], frozen=True):
    metadata: Metadata = Metadata()
    items: tuple[ItemT, ...] = ()
