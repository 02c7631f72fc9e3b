"""clearml.conf in the `config` command: showing it, checking it, and importing it with a `daemon` command line."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from task_agent.clearml.commands.flags import daemon_flags, switch
from task_agent.clearml.commands.parsing import CompatCommand, normalise
from task_agent.clearml.commands.queues import make_queues, read_command_line
from task_agent.clearml.config.command_line import CommandLine
from task_agent.clearml.config.conf import read_conf
from task_agent.clearml.config.translate import translate, warn_of_unknown_keys
from task_agent.cli.output import say
from task_agent.config.hocon import format_hocon, read_hocon
from task_agent.config.loading import queue_files
from task_agent.config.queues import make_queue
from task_agent.config.tree import Tree, durations_as_text, masked, merge
from task_agent.model.errors import InvalidConfig
from task_agent.node.disk.files import write_atomically
from task_agent.node.paths import Paths


def describe_conf(file: str | None) -> tuple[str, Tree]:
    """Return a title, and the merged clearml.conf with its secrets masked. That is empty if there is none."""
    conf = read_conf(file, os.environ)
    warn_of_unknown_keys(conf)
    tree = masked(conf.tree) if conf.files or conf.value("api.api_server") else {}
    return f"{conf.origin}, as `daemon --queue` and `execute` see it", tree


def check_conf(file: str) -> None:
    """Raise InvalidConfig if a queue could not use this clearml.conf."""
    make_queue({"name": "check", "source": "clearml", "clearml": {"config_file": file}}, file)


class PastedCommand(CompatCommand):
    """Accepts a pasted clearml-agent command line, quoted or not, with or without `clearml-agent daemon`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags: list[str] = []
        for arg in args:
            is_line = re.match(r"(\S*-agent|daemon|--[\w-]+)\s", arg) and not {"--docker", "--podman"} & {*flags}
            try:
                flags += shlex.split(arg) if is_line else [arg]
            except ValueError as error:
                raise click.UsageError(f"the quoted command line cannot be read: {error}", ctx) from error
        if "--" in flags:
            flags.remove("--")
        at = flags.index("daemon") if "daemon" in flags else None
        if at is not None and "--queue" not in flags[:at]:  # after --queue, it is a queue's name
            before = [word for word in flags[:at] if not word.endswith("-agent") and word != "-d"]
            flags = [*before, *flags[at + 1 :]]
        return super().parse_args(ctx, normalise(["import", *flags])[1:])


@click.command("import", cls=PastedCommand)
@click.argument("file", required=False, metavar="[CLEARML_CONF]")
@switch("--dry-run", help="Print the files, with secrets masked, and write nothing.")
@daemon_flags
@switch("--detached", "-d", hidden=True, expose_value=False)
@switch("--foreground", hidden=True, expose_value=False)
@click.pass_context
def import_config(context: click.Context, /, file: str | None, dry_run: bool, **flags: Any) -> None:
    """Write a queue file for each queue of a clearml-agent command line.

    \b
      task-agent config import --queue train eval --gpus 0,1 --docker
    """
    paths = Paths.find()
    flags["config_file"] = file or flags["config_file"] or context.obj
    line = read_command_line(flags, paths)
    own = line.queue_keys(cpu_worker=f"cpu:{_file_name(line.queue_names[0])}")
    make_queues(line, own, paths)  # refuses what would not load
    shared = line.shared_keys() if paths.packaged else _beyond_the_file(line)  # the service cannot read a user's file
    files = {path: read_hocon(path) for path in queue_files(paths.config)}
    existing = {keys.get("name", path.stem): keys for path, keys in files.items() if keys}
    for name, keys in own.items():
        keys = durations_as_text(merge(keys, shared))
        for candidate in (name, *(f"{name}-{number}" for number in range(2, len(existing) + 3))):
            data = {"name": candidate, **keys}
            target = paths.config / "queues.d" / f"{_file_name(candidate)}.conf"
            if existing.get(candidate) == data or not (candidate in existing or target.exists()):
                break
        if dry_run:
            click.echo(f"# {target}\n{format_hocon(masked(data))}")
        elif target.exists():
            click.echo(f"{target} says this already")
        else:
            _write(target, format_hocon(data), paths)
            click.echo(f"wrote {target}")
    if not dry_run:
        say("`task-agent daemon --detached` serves them, or `task-agent reload` if the daemon is running")


def _beyond_the_file(line: CommandLine) -> Tree:
    """Return the keys that flags and variables add to clearml.conf, which the queue file will read by itself."""
    whole = line.shared_keys()
    try:
        bare = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ}
        from_file = translate(read_conf(whole["clearml"]["config_file"], bare), line.backend)
    except (KeyError, InvalidConfig):  # there is no file, or it is not enough by itself
        return whole
    added = {**_difference(whole, from_file), "backend": whole["backend"]}
    return added if "config" not in added["clearml"] and merge(from_file, added) == whole else whole


def _difference(new: Mapping[str, Any], old: Mapping[str, Any]) -> Tree:
    return {
        key: _difference(value, old[key]) if isinstance(value, dict) and isinstance(old.get(key), dict) else value
        for key, value in new.items()
        if value != old.get(key)
    }


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:80]


def _write(target: Path, text: str, paths: Paths) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, text.encode(), mode=0o600)  # it may hold logins
    if paths.packaged:
        os.chown(target, -1, paths.state.stat().st_gid)
        target.chmod(0o640)
