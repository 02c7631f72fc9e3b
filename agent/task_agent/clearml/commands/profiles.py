"""Adding a `daemon --queue ...` command line to the daemon as a profile, and finding it again to stop it."""

import itertools
import re
import socket
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import click
import msgspec

from task_agent.clearml.commands.foreground import end_profile, hold, in_systemd_unit, start_daemon_outside_unit
from task_agent.clearml.commands.queues import make_queues, read_command_line
from task_agent.clearml.config.command_line import CommandLine
from task_agent.clearml.source.api import ClearmlApi
from task_agent.clearml.source.queues import find_queue, options_of, server_of
from task_agent.cli.output import say
from task_agent.client import Client
from task_agent.dispatcher.profile_marks import Mark, changing_marks, live_marks, remove_mark, write_mark
from task_agent.model.errors import InvalidConfig, TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.node.clock import boot_id
from task_agent.node.paths import Paths


def start_profile(flags: Mapping[str, Any], paths: Paths, detached: bool, show_logs: bool) -> None:
    """Add the command line's queues to the daemon. This returns only with `detached`, outside a systemd unit."""
    held = not detached or in_systemd_unit()
    line = read_command_line(flags, paths)
    # Checked before anything is started, so that a wrong command line leaves nothing behind.
    drafts = make_queues(line, line.queue_keys("cpu"), paths)
    _find_on_server(drafts)
    client = Client(paths, lambda: start_daemon_outside_unit(paths))
    supervisor = f"{boot_id()} {client.status().supervisor.pid}"
    with changing_marks(paths):
        marks = live_marks(paths)
        worker, served = _worker_id(line, marks, supervisor), line.queue_names
        mark = Mark(f"{worker} ({', '.join(served)})", worker, served, held, supervisor)
        for other in marks:
            if other.worker == worker and {*other.queues} & {*served} and (other.held or other.profile != mark.profile):
                hint = f"stop it first: task-agent daemon --stop {worker}"
                raise TaskAgentError(f"the worker {other.profile} is already running", hint)
        place = re.sub(r"[^\w.:,@-]", "-", worker.removeprefix(f"{socket.gethostname()}:"))[-90:]
        cpu_worker = f"cpu:{worker.rpartition(':cpu:')[2] if _is_numbered(line) else place}"
        queues = [msgspec.structs.replace(each, name=f"{each.name}@{place}", cpu_worker=cpu_worker) for each in drafts]
        descriptor = write_mark(paths, mark)
        try:
            client.set_profile(mark.profile, queues)
        except TaskAgentError:
            if not any(other.profile == mark.profile for other in marks):
                remove_mark(paths, mark.profile)
            raise
    say(f"the worker {worker} serves {', '.join(served)}")
    if paths.packaged:
        say("its tasks run in the task-agent service, with that user's files and environment")
    if held:
        hold(descriptor, mark.profile, [queue.name for queue in queues], detached, show_logs)


def stop_profiles(flags: Mapping[str, Any], paths: Paths, ids: Sequence[str]) -> None:
    """Stop the profiles of these worker ids or, without ids, the one that the same flags added."""
    for mark in _named(ids, paths) if ids else [_matching(read_command_line(flags, paths), paths)]:
        end_profile(paths, mark.profile)
        say(f"the worker {mark.profile} has stopped; running tasks go on")


def print_schedule(flags: Mapping[str, Any], paths: Paths) -> None:
    line = read_command_line(flags, paths)
    queue = make_queues(line, {"status": {"source": "clearml"}}, paths)[0]
    options, now = options_of(queue), datetime.now()
    running = [mark.profile for mark in live_marks(paths) if _same_worker(line, mark)]
    click.echo(f"running: {'; '.join(running) or 'no'}")
    spans = "; ".join(options.uptime or options.downtime) or "always"
    click.echo(f"{'downtime' if options.downtime else 'uptime'}: {spans}")
    click.echo(f"now: {'up' if options.takes_tasks_at(now.weekday(), now.hour) else 'down'}, by the schedule")


def _matching(line: CommandLine, paths: Paths) -> Mark:
    """Return the mark of the profile that this command line added earlier."""
    wanted = {*line.queue_names} if line.flags.queue else None
    found = [mark for mark in live_marks(paths) if _same_worker(line, mark) and wanted in (None, {*mark.queues})]
    if not found:
        raise _no_such_worker(line.worker_id() + (f" ({', '.join(line.queue_names)})" if wanted else ""), paths)
    if len({frozenset(mark.queues) for mark in found}) > 1:
        hint = "add its --queue, or give its id to --stop"
        raise TaskAgentError(f"these flags fit {' and '.join(mark.profile for mark in found)}", hint)
    return found[-1]


def _named(ids: Sequence[str], paths: Paths) -> list[Mark]:
    """Return the marks with these worker ids or profile names."""
    marks = [mark for mark in live_marks(paths) if mark.worker in ids or mark.profile in ids]
    if missing := {*ids} - {name for mark in marks for name in (mark.worker, mark.profile)}:
        raise _no_such_worker(", ".join(sorted(missing)), paths)
    return marks


def _no_such_worker(name: str, paths: Paths) -> TaskAgentError:
    running = "; ".join(mark.profile for mark in live_marks(paths))
    hint = f"these are: {running}" if running else "`task-agent daemon --stop` alone stops the daemon itself"
    return TaskAgentError(f"no worker {name} is running here", hint)


def _find_on_server(queues: Sequence[QueueSettings]) -> None:
    """Raise InvalidConfig if the server lacks a queue. Only warn if it is down: it may be booting too."""
    api = ClearmlApi(server_of(queues[0]))
    try:
        for queue in queues:
            find_queue(api, options_of(queue), queue.name)
    except InvalidConfig:
        raise
    except TaskAgentError as error:
        say(f"warning: {error.message}; the daemon keeps trying, and `task-agent status` shows how it fares")


def _is_numbered(line: CommandLine) -> bool:
    """Return whether the worker id ends in a slot number, as that of a worker without GPUs does."""
    return line.worker_id(0) != line.worker_id(1)


def _same_worker(line: CommandLine, mark: Mark) -> bool:
    slot = mark.worker.rpartition(":")[2]
    return mark.worker == line.worker_id(int(slot) if slot.isdecimal() else 0)


def _worker_id(line: CommandLine, marks: Sequence[Mark], supervisor: str) -> str:
    """Return the worker id for a new profile.

    Giving a line without GPUs twice makes two workers. Giving it again after a restart of the daemon adds none.
    """
    for mark in marks:
        is_earlier = not mark.held and mark.supervisor != supervisor
        if is_earlier and _same_worker(line, mark) and mark.queues == line.queue_names:
            return mark.worker
    taken = {mark.worker.rpartition(":cpu:")[2] for mark in marks}
    return line.worker_id(next(slot for slot in itertools.count() if str(slot) not in taken))
