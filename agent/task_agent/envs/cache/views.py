"""Describe the private view, which keeps a task's writes out of the cache. The launch is what mounts it."""

from collections.abc import Iterable
from pathlib import Path

from task_agent.backend import Job, View
from task_agent.node.cache.entries import BASE_KINDS, DOWNLOAD_KINDS


def private_view(job: Job, shared: Iterable[Path]) -> View | None:
    """Return the view for a task's launch, in which its writes to shared folders stay its own.

    Args:
        job: The attempt. What its task changes is kept with its layer.
        shared: The `shared` folders of its `Environment`. The rest of the cache is read-only in the view.

    Returns:
        None if the queue turns private views off.
    """
    setting, cache = job.queue.packages.private_view, job.setup.paths.cache
    if setting == "never":
        return None
    read_only = [str(cache / kind) for kind in (*BASE_KINDS, *DOWNLOAD_KINDS, "python")]
    changes, work = job.folder.layer / ".changes", job.folder.scratch / "view"
    return View(list(dict.fromkeys(map(str, shared))), read_only, str(changes), str(work), setting == "always")
