"""The commands for submitted tasks: `ls`, `show`, `logs`, `wait`, `abort`, `retry` and `rm`."""

import os
import shlex
import sys
import time

import click

from task_agent.cli.completion import complete_queue, complete_task
from task_agent.cli.output import json_option, print_json, print_table, say
from task_agent.client import Client, IfStopped
from task_agent.model.attempt import State
from task_agent.model.units import format_duration, parse_duration
from task_agent.model.views import TaskView

one_task = click.argument("task", metavar="ID", shell_complete=complete_task)
some_tasks = click.argument("tasks", metavar="ID...", nargs=-1, required=True, shell_complete=complete_task)


@click.command()
@click.option("--state", "states", type=click.Choice([*map(str, State)]), multiple=True, help="Only in this state.")
@click.option("--queue", "-q", metavar="NAME", shell_complete=complete_queue, help="Only in this queue.")
@click.option("--limit", "-n", type=click.IntRange(1), metavar="N", help="The newest N.  [default: 50; JSON: 1000]")
@click.option("--all", "-a", "everything", is_flag=True, help="List all, with no limit.")
@json_option
def ls(states: tuple[str, ...], queue: str | None, limit: int | None, everything: bool, as_json: bool) -> None:
    """List the newest tasks, and all that are under way."""
    max_tasks = limit or (1000 if as_json else 50)
    tasks = _client(IfStopped.USE_DISK).tasks([*map(State, states)], queue, None if everything else max_tasks)
    if as_json:
        print_json(tasks)
    else:
        rows = [(t.id, t.state, _reason(t), t.queue, ",".join(t.gpus), _run_time(t), t.name[:80]) for t in tasks]
        print_table(("ID", "STATE", "REASON", "QUEUE", "GPUS", "TIME", "NAME"), rows)
    if not (everything or limit) and len(tasks) >= max_tasks:
        say(f"these are the newest {max_tasks}; --all lists the rest")


def _client(if_stopped: IfStopped = IfStopped.START) -> Client:
    return Client(if_stopped=if_stopped, notify=say)


def _reason(task: TaskView) -> str:
    return "" if task.state is State.COMPLETED else task.reason or ""


def _run_time(task: TaskView) -> str:
    return format_duration((task.ended_at or time.time()) - task.started_at) if task.started_at else ""


@click.command()
@one_task
@json_option
def show(task: str, as_json: bool) -> None:
    """Show one task: its result or why it waits, its files, and the time of each phase."""
    detail = _client(IfStopped.USE_DISK).show(task)
    if as_json:
        return print_json(detail)
    more = detail.output_count - len(detail.outputs)
    workdir_kept = detail.workdir and (not detail.state.ended or os.path.isdir(detail.workdir))
    fields: list[tuple[str, object]] = [
        ("id", detail.id),
        ("name", detail.name),
        ("command", shlex.join(detail.command)),
        ("queue", detail.queue),
        ("state", detail.state),
        ("waiting", detail.waiting),
        ("reason", _reason(detail)),
        *(("", line) for line in detail.message.splitlines()),
        ("exit code", detail.exit_code),
        ("after", ", ".join(detail.after)),
        ("worker", detail.worker),
        ("gpus", ",".join(detail.gpus)),
        ("submitted", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(detail.submitted_at))),
        ("workdir", detail.workdir if workdir_kept else None),
        *(("" if index else "wrote", path) for index, path in enumerate(detail.outputs)),
        ("", f"and {more} more" if more else ""),
    ]
    for attempt in detail.history:
        facts = attempt.facts
        phases = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in attempt.phases.items())
        fields.append((f"attempt {attempt.number}", f"{attempt.state}: {phases}" if phases else attempt.state))
        fields += [("  commit", facts.commit), ("  python", facts.python), ("  image", facts.image)]
        fields += [("  substituted", what) for what in facts.substitutions]
    print_table(None, [field for field in fields if field[1] not in (None, "")])


@click.command()
@one_task
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the task has ended.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt.  [default: all, in order]")
def logs(task: str, follow: bool, attempt: int | None) -> None:
    """Print a task's log. Its output goes to stdout, and agent messages to stderr."""
    from task_agent.cli.following import print_log

    client = _client(IfStopped.START if follow else IfStopped.USE_DISK)
    print_log(client.read_log(task, follow, attempt), show_activity=follow)


@click.command()
@some_tasks
def wait(tasks: tuple[str, ...]) -> None:
    """Wait until these tasks have ended. Exits 0 only if all of them completed."""
    ended = _client().wait(tasks)
    not_completed = [task for task in ended if task.state is not State.COMPLETED]
    for task in not_completed:
        say(f"task {task.id} {task.state} ({task.reason}): {task.message}")
    sys.exit(bool(not_completed))


@click.command()
@some_tasks
@click.option("--grace", type=parse_duration, metavar="TIME", help="Override the queue's stop_grace; 0 kills.")
def abort(tasks: tuple[str, ...], grace: float | None) -> None:
    """Stop tasks, in any phase. They get SIGTERM now, and SIGKILL after the grace."""
    _client().abort(tasks, grace)


@click.command()
@one_task
def retry(task: str) -> None:
    """Queue an ended task again. It keeps its code and its id, which is printed."""
    _client().retry(task)
    click.echo(task)


@click.command()
@click.argument("tasks", metavar="ID...", nargs=-1, shell_complete=complete_task)
@click.option("--deleted", is_flag=True, help="Select the tasks that were deleted on their ClearML server.")
@click.option("--force", is_flag=True, help="Even if other tasks use their files.")
def rm(tasks: tuple[str, ...], deleted: bool, force: bool) -> None:
    """Delete tasks that are not running. Their logs and the files that they wrote go too."""
    if bool(tasks) == deleted:
        raise click.UsageError("give either ids or --deleted")
    client = _client()
    if deleted:
        client.timeout_s = None  # the servers may be slow
        tasks = client.find_deleted_tasks()
    if not tasks:
        say("no server that answers has deleted a task that is kept here")
        return
    client.remove(tasks, force)
    if deleted:
        click.echo("\n".join(tasks))
