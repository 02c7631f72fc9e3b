"""Finding a queue on the server, and looking into it."""

from msgspec.structs import replace

from task_agent.config.clearml.options import ClearmlOptions
from task_agent.model.errors import InvalidConfig
from task_agent.sources.clearml.api import NAME_TAKEN, Api, Rejected


def find_queue(api: Api, options: ClearmlOptions, own_name: str) -> str:
    """The id of the server's queue that a queue of ours serves. It is created if the options say so."""
    # Compared here, since the server takes a name for a case-sensitive regular expression.
    queues = list(api.get_all("queues", ["name", "system_tags"]))
    wanted = "default" if options.default_queue else options.queue or own_name
    marked = [queue for queue in queues if options.default_queue and "default" in queue.get("system_tags", ())]
    exact = [queue for queue in queues if wanted in (queue["id"], queue["name"])]
    similar = [queue for queue in queues if wanted.casefold() == queue["name"].casefold()]
    if len(found := marked[:1] or exact[:1] or similar) == 1:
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


def is_waiting(api: Api, task: str, queue: str | None) -> bool:
    """Whether the queue has an entry for the task."""
    queues = api.get_all("queues", ["entries"], id=[queue] if queue else [])
    return any(entry["task"] == task for found in queues for entry in found.get("entries", ()))
