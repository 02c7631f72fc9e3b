"""The `cache` command."""

import time

import click

from task_agent.cli.output import json_option, print_json, print_table
from task_agent.client import Client, IfStopped
from task_agent.model.units import format_duration, format_size, parse_size


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List the cached environments, mirrors and downloads."""
    if context.invoked_subcommand:
        return
    client = Client(if_stopped=IfStopped.USE_DISK)
    entries = client.cache_entries()
    if as_json:
        return print_json(entries)
    rows = []
    for entry in entries:
        last_used = "in use" if entry["in_use"] else f"{format_duration(time.time() - entry['last_used'])} ago"
        rows.append((entry["kind"], entry["key"], format_size(entry["bytes"]), last_used))
    print_table(("KIND", "KEY", "SIZE", "LAST USED"), rows)
    click.echo(f"{format_size(sum(entry['bytes'] for entry in entries))} in {client.paths.cache}")


@cache.command()
@click.option("--keep", type=parse_size, default="0", metavar="SIZE", help="Keep this much, by most recent use.")
def prune(keep: int) -> None:
    """Delete what no task is using. It is rebuilt when it is needed."""
    freed = Client(if_stopped=IfStopped.USE_DISK).prune_cache(keep)
    click.echo(f"freed {format_size(freed)}")
