"""The `clearml` section of a queue. It holds all that the source needs, so the source reads no file."""

from typing import Any

from task_agent.clearml.config.schedule import weekly_hours
from task_agent.model.base import Section
from task_agent.model.units import Seconds


class ClearmlOptions(Section, frozen=True):
    config_file: str = ""
    # The merged clearml.conf: files, then variables. It names the server, and tasks get it for the SDK.
    config: dict[str, Any] = {}

    queue: str = ""  # the name (in any case) or id on the server; empty: this queue's own name
    default_queue: bool = False  # serve the server's default queue instead
    create_queue: bool = False
    task: str = ""  # run this one task, once and whatever its status, and serve no queue of the server
    require_queue: bool = False  # ... but only if it is queued
    report: bool = True  # ... and, if false, send neither its log nor its final status

    worker_name: str = ""  # empty: the host's name
    worker_id: str = ""  # replaces the derived "NAME:gpu0,1"
    worker_tags: tuple[str, ...] = ()
    services: bool = False  # each task appears as the worker "ID:service:TASK"
    uptime: tuple[str, ...] = ()
    downtime: tuple[str, ...] = ()
    ping_interval_s: Seconds = 60.0
    claim_timeout_s: Seconds = 30.0  # a task that was popped but not started for this long is enqueued again
    abort_callback_limit_s: Seconds = 1800.0
    collapse_progress: bool = True  # false: each redraw of a progress bar becomes a line
    disk_path: str = ""  # whose free space is reported; empty: the home folder

    # How a task document is read.
    task_environment: bool = False  # export the hyperparameter section "Environment"
    root_python_path: bool = False  # the root on PYTHONPATH, in place of the working folder and the script's
    extra_python_path: tuple[str, ...] = ()
    code_folder: str = ""  # run in this existing folder, with no checkout

    def __post_init__(self) -> None:
        if self.uptime and self.downtime:
            raise ValueError("give uptime or downtime, not both")
        weekly_hours(self.uptime or self.downtime)

    def takes_tasks_at(self, weekday: int, hour: int) -> bool:
        """Return whether the schedule allows taking a task. `weekday` is 0 on Monday, as in `datetime`."""
        listed = (weekday, hour) in weekly_hours(self.uptime or self.downtime)
        return listed if self.uptime else not listed
