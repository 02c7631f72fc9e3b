"""The `config` command and its subcommands."""

import click
import msgspec

from task_agent.clearml.commands.config import check_conf, describe_conf, import_config
from task_agent.clearml.commands.flags import config_flags
from task_agent.cli.output import json_option, print_json
from task_agent.config.loading import load_settings
from task_agent.config.tree import leaves, masked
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
    conf_title, conf = describe_conf(config_file)
    if as_json:
        return print_json({**settings["agent"], "queues": settings["queues"], "clearml": conf})
    sections = {f"{folder}/agent.conf": settings["agent"]}
    sections |= {f"queue {name}": queue for name, queue in settings["queues"].items()}
    sections |= {conf_title: conf} if conf else {}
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
        check_conf(file)
        click.echo(f"{file} is valid")


config.add_command(import_config)
