"""`config`."""

import os

import click
import msgspec

from task_agent.clearml.commands.config_import import import_config
from task_agent.clearml.commands.flags import config_flags
from task_agent.clearml.config.conf import read_conf
from task_agent.clearml.config.translate import warn_of_unknown_keys
from task_agent.clearml.config.tree import leaves, masked
from task_agent.cli.output import json_option, print_json
from task_agent.config.loading import load_settings
from task_agent.config.queues import make_queue
from task_agent.node.paths import Paths


@click.group(invoke_without_command=True)
@config_flags
@json_option
@click.pass_context
def config(context: click.Context, config_file: str | None, as_json: bool) -> None:
    """Print the merged configuration, with secrets masked. Durations are in seconds and sizes in bytes."""
    context.obj = config_file
    if context.invoked_subcommand:
        return
    folder = Paths.find().config
    settings = masked(msgspec.to_builtins(load_settings(folder)))
    for queue in settings["queues"].values():
        queue.update(queue.pop("sections"))
        del queue["inherited"]
    conf = read_conf(config_file, os.environ)
    warn_of_unknown_keys(conf)
    clearml = masked(conf.tree) if conf.files or conf.value("api.api_server") else {}
    if as_json:
        return print_json({**settings["agent"], "queues": settings["queues"], "clearml": clearml})
    sections = {f"{folder}/agent.conf": settings["agent"]}
    sections |= {f"queue {name}": queue for name, queue in settings["queues"].items()}
    sections |= {f"{conf.origin}, as `daemon --queue` and `execute` see it": clearml} if clearml else {}
    for number, (title, section) in enumerate(sections.items()):
        click.echo(f"\n# {title}" if number else f"# {title}")
        for key, value in leaves(section):
            click.echo(f"{key} = {msgspec.json.encode(value).decode()}")


@config.command()
@config_flags
@click.pass_obj
def check(outer_file: str | None, config_file: str | None) -> None:
    """Check the files without applying them."""
    folder = Paths.find().config
    queues = load_settings(folder).queues
    click.echo(f"{folder} is valid; its queues are {', '.join(queues)}")
    if file := config_file or outer_file:
        make_queue({"name": "check", "source": "clearml", "clearml": {"config_file": file}}, file)
        click.echo(f"{file} is valid")


config.add_command(import_config)
