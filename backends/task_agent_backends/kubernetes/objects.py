"""The few fields of Kubernetes' objects that the backend reads."""

from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Struct

ItemT = TypeVar("ItemT")


class _Fields(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Fields, frozen=True):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Condition(_Fields, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class StateDetail(_Fields, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    finished_at: datetime | None = None


class ContainerState(_Fields, frozen=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class Container(_Fields, frozen=True, rename={"image_id": "imageID"}):
    name: str = ""
    image_id: str = ""
    state: ContainerState = ContainerState()


class ObjectStatus(_Fields, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[Container, ...] = ()
    init_container_statuses: tuple[Container, ...] = ()


class Object(_Fields, frozen=True):
    """A Job or a pod."""

    metadata: Metadata = Metadata()
    status: ObjectStatus = ObjectStatus()
    gone: bool = False  # ours: this is the last that was seen of it

    def condition(self, kind: str, status: str = "True") -> Condition | None:
        return next((found for found in self.status.conditions if (found.type, found.status) == (kind, status)), None)

    def container(self, name: str) -> Container:
        return next((found for found in self.status.container_statuses if found.name == name), Container())


class Event(_Fields, frozen=True):
    involved_object: Metadata = Metadata()
    message: str = ""
    last_timestamp: str | None = None


class Listing(_Fields, Generic[ItemT], frozen=True):
    metadata: Metadata = Metadata()
    items: tuple[ItemT, ...] = ()
