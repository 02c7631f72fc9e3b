"""Finding a queue on the server, and keeping its entries as they were last polled."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.config.server import Server
from task_agent.clearml.source.api import NAME_TAKEN, ClearmlApi, Json, Rejected, server_backoff
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import QueueSettings
from task_agent.node.environment import inherited_environment


def options_of(queue: QueueSettings) -> ClearmlOptions:
    return msgspec.convert(queue.sections.get("clearml", {}), ClearmlOptions)


def server_of(queue: QueueSettings) -> Server:
    return Server.of(options_of(queue).config, inherited_environment(queue.inherited))


def find_queue(api: ClearmlApi, options: ClearmlOptions, own_name: str) -> str:
    """Return the id of the server's queue that a local queue serves, creating it if the options say so."""
    # Compared here, since the server takes a name for a case-sensitive regular expression.
    queues = list(api.get_all("queues", ["name", "system_tags"]))
    wanted = "default" if options.default_queue else options.queue or own_name
    marked = [queue for queue in queues if options.default_queue and "default" in queue.get("system_tags", ())]
    exact = [queue for queue in queues if wanted in (queue["id"], queue["name"])]
    similar = [queue for queue in queues if wanted.casefold() == queue["name"].casefold()]
    found = marked[:1] or exact[:1] or similar
    if len(found) == 1:
        return str(found[0]["id"])
    if found:
        names = " and ".join(repr(queue["name"]) for queue in found)
        raise InvalidConfig(f"the queue {wanted!r} could be {names} on {api.server.api}", "write its name exactly")
    if not options.create_queue:
        names = ", ".join(sorted(repr(queue["name"]) for queue in queues)[:20]) or "none"
        raise InvalidConfig(
            f"the ClearML server {api.server.api} has no queue {wanted!r}; it has {names}",
            "correct the name, or have it created with --create-queue or clearml.create_queue",
        )
    try:
        return str(api.call("queues.create", name=wanted)["id"])
    except Rejected as error:
        if error.subcode != NAME_TAKEN:
            raise InvalidConfig(f"the queue {wanted!r} cannot be created: {error.message}") from error
    return find_queue(api, replace(options, create_queue=False), own_name)  # another agent was quicker


def is_in_queue(api: ClearmlApi, task: str, queue: str) -> bool:
    """Return whether the queue has an entry for the task."""
    queues = api.get_all("queues", ["entries"], id=[queue] if queue else [])
    return any(entry["task"] == task for found in queues for entry in found.get("entries", ()))


class ServerQueue:
    """One of the server's queues as last polled. All local queues that serve it share one object."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.entries: list[Json] = []
        self.tags: list[str] = []
        self.last_pop = threading.Event()
        self.last_pop.set()
        self._failure: str | None = None
        self._backoff, self._held_until = server_backoff(first_s=0.2), 0.0

    @property
    def problem(self) -> str | None:
        """Why the last pop failed, for as long as its back-off lasts. The queue offers no task meanwhile."""
        return self._failure if time.monotonic() < self._held_until else None

    def pop_succeeded(self) -> None:
        self._failure = None
        self._backoff.reset()

    def pop_failed(self, error: Exception) -> None:
        self._failure, self._held_until = str(error), time.monotonic() + self._backoff.next_s()


class PopTurn:
    """A claim's place in the line for popping a queue.

    Only the head can be popped, so tasks that are claimed together must be popped in the order of their claims.
    """

    def __init__(self, queue: ServerQueue, task: str) -> None:
        self.queue = queue
        self.entry = next((entry for entry in queue.entries if entry["task"] == task), None)
        self._previous, self._done = queue.last_pop, threading.Event()
        queue.last_pop = self._done

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Wait for the earlier pops, and record whether the one in the `with` block succeeds."""
        self._previous.wait()
        try:
            yield
            self.queue.pop_succeeded()
        except Exception as error:
            self.queue.pop_failed(error)
            raise
        finally:
            self._done.set()
