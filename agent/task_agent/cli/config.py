"""`config`."""

import click
import msgspec

from task_agent.cli.output import json_option, print_json
from task_agent.config.loading import load_settings
from task_agent.host.paths import Paths
from task_agent.model.secrets import hide


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    """Print the merged configuration, with secrets masked. Durations are in seconds and sizes in bytes."""
    if context.invoked_subcommand:
        return
    folder = Paths.find().config
    settings = hide(msgspec.to_builtins(load_settings(folder)))
    for queue in settings["queues"].values():
        queue.update(queue.pop("sections"))
        del queue["inherited"]
    if as_json:
        return print_json({**settings["agent"], "queues": settings["queues"]})
    click.echo(f"# {folder}/agent.conf")
    _print_keys(settings["agent"])
    for name, queue in settings["queues"].items():
        click.echo(f"\n# queue {name}")
        _print_keys(queue)


def _print_keys(section: dict[str, object], prefix: str = "") -> None:
    for key, value in section.items():
        if isinstance(value, dict):
            _print_keys(value, f"{prefix}{key}.")
        else:
            click.echo(f"{prefix}{key} = {msgspec.json.encode(value).decode()}")


@config.command()
def check() -> None:
    """Check the files without applying them."""
    folder = Paths.find().config
    queues = load_settings(folder).queues
    click.echo(f"{folder} is valid; its queues are {', '.join(queues)}")
