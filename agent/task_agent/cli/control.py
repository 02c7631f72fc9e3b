"""The commands that inspect or control the daemon: `status`, `doctor`, `reload`, `drain` and `resume`."""

import sys

import click

from task_agent.cli.output import json_option, print_json, print_table, printable, say
from task_agent.client import Client
from task_agent.node.paths import Paths

STATUS_TIMEOUT_S = 15.0


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the daemon's queues, workers and GPUs. Exits 1 if it is not running."""
    daemon = Client(timeout_s=STATUS_TIMEOUT_S).status()
    if as_json:
        return print_json(daemon)
    click.echo(f"task-agent {daemon.version}: supervisor {daemon.supervisor.pid}, dispatcher {daemon.dispatcher.pid}")
    notices = [*daemon.problems, *daemon.notices, *filter(None, [daemon.deleted.notice])]
    if daemon.draining:
        notices.append("drained: no task starts until `task-agent resume`")
    if daemon.unreported:
        notices.append(f"{daemon.unreported} ended attempts have yet to be reported to their source")
    for notice in notices:
        click.secho(printable(notice), fg="yellow")
    click.echo()
    queues = [(q.name, q.source, q.backend, q.priority, q.queued, q.running, q.problem) for q in daemon.queues]
    print_table(("QUEUE", "SOURCE", "BACKEND", "PRIORITY", "QUEUED", "RUNNING", ""), queues)
    click.echo()
    workers = [(w.name, w.pid or "starting", ", ".join(w.queues), " ".join(w.tasks)) for w in daemon.workers]
    print_table(("WORKER", "PID", "QUEUES", "TASKS"), workers)
    if daemon.gpus:
        click.echo()
        print_table(("GPU", "NAME", "TASKS", ""), [(g.id, g.name, " ".join(g.tasks), g.problem) for g in daemon.gpus])


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check that this machine can run tasks. If a check fails, say how to fix it and exit 1."""
    from task_agent.diagnostics import run_checks

    checks = []
    for check in run_checks(Paths.find()):
        checks.append(check)
        if not as_json:
            verdict = click.style("ok  ", fg="green") if check.ok else click.style("FAIL", fg="red", bold=True)
            click.echo(f"{verdict}  {printable(': '.join(filter(None, (check.subject, check.detail))))}")
            if not check.ok:
                click.echo(f"      fix: {printable(check.fix)}")
    if as_json:
        print_json(checks)
    sys.exit(0 if all(check.ok for check in checks) else 1)


@click.command()
def reload() -> None:
    """Apply the configuration files. Running tasks are not touched, and a bad file changes nothing."""
    for notice in Client().reload():
        say(notice)
    say("reloaded")


@click.command()
@click.option("--wait", is_flag=True, help="Return once no task is running.")
@click.option("--interrupt", is_flag=True, help="For a shutdown: stop running tasks too, as interrupted, and wait.")
def drain(wait: bool, interrupt: bool) -> None:
    """Start no more tasks until `resume`. Running tasks go on."""
    if interrupt:
        from task_agent.client.daemon import interrupt_tasks

        interrupt_tasks(Paths.find())
    else:
        Client().drain(wait)
    say("drained; `task-agent resume` starts tasks again")


@click.command()
def resume() -> None:
    """Start tasks again after `drain`."""
    Client().resume()
    say("resumed")
