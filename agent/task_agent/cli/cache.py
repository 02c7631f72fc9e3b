"""`cache`."""

import time

import click
from msgspec import to_builtins

from task_agent.cli.output import json_option, print_json, print_table
from task_agent.model.units import format_duration, format_size, parse_size
from task_agent.node.paths import Paths
from task_agent.node.service_user import become_service_user
from task_agent.protocol.connection import Client
from task_agent.protocol.messages import ListCache, PruneCache
from task_agent.protocol.sockets import supervisor_pid


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List the cached environments, mirrors and downloads."""
    if context.invoked_subcommand:
        return
    from task_agent.node.cache.eviction import usage

    paths = Paths.find()
    entries = (
        Client(paths).call(ListCache(), timeout_s=None) if _through_daemon(paths) else to_builtins(usage(paths.cache))
    )
    if as_json:
        return print_json(entries)
    rows = [
        (
            e["kind"],
            e["key"],
            format_size(e["bytes"]),
            "in use" if e["in_use"] else f"{format_duration(time.time() - e['last_used'])} ago",
        )
        for e in entries
    ]
    print_table(("KIND", "KEY", "SIZE", "LAST USED"), rows)
    click.echo(f"{format_size(sum(entry['bytes'] for entry in entries))} in {paths.cache}")


@cache.command()
@click.option("--keep", type=parse_size, default="0", metavar="SIZE", help="Keep this much of the most recently used.")
def prune(keep: int) -> None:
    """Delete what no task is using. It is made again when it is needed."""
    from task_agent.node.cache import eviction

    paths = Paths.find()
    freed = (
        Client(paths).call(PruneCache(keep), timeout_s=None)
        if _through_daemon(paths)
        else eviction.prune(paths.cache, keep)
    )
    click.echo(f"freed {format_size(freed)}")


def _through_daemon(paths: Paths) -> bool:
    """A service's cache is for its own user to read and change."""
    return supervisor_pid(paths) is not None or not become_service_user(paths)
