"""The `run` and `submit` commands."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import task_agent.client.submitting  # noqa: F401 (early, since importing is quicker while `main` has gc off)
from task_agent.cli.completion import complete_queue, complete_task
from task_agent.cli.output import say
from task_agent.client import Client, IfStopped
from task_agent.client.options import TaskOptions
from task_agent.model.errors import InvalidSpec
from task_agent.model.units import parse_duration

_SETTINGS = {"allow_interspersed_args": False}  # everything after the script's name is the script's
# Each has the name of a field of TaskOptions.
_OPTIONS = (
    click.option("-m", "module", is_flag=True, help="The first argument is a module, as with `python -m`."),
    click.option("--queue", "-q", metavar="NAME", shell_complete=complete_queue, help="[default: default]"),
    click.option("--name", metavar="TEXT", help="The name in `ls`.  [default: the command]"),
    click.option("--package", "packages", metavar="SPEC", multiple=True, help="Install this package. Repeatable."),
    click.option("--requirements", type=click.Path(dir_okay=False), help="Use this requirements file."),
    click.option("--python", metavar="X.Y", help="The version of Python."),
    click.option("--gpus", type=click.IntRange(0), metavar="N", help="How many GPUs; 0 for none."),
    click.option("--image", metavar="IMAGE", help="The container image, on a queue that runs them."),
    click.option("--env", "-e", metavar="K=V", multiple=True, help="Set a variable; K alone passes yours on."),
    click.option("--repo", metavar="URL", help="Run this repository, not the current folder."),
    click.option("--commit", metavar="SHA", help="With --repo: a commit or a tag."),
    click.option("--branch", metavar="NAME", help="With --repo.  [default: the remote's]"),
    click.option("--link", "links", type=click.Path(exists=True), multiple=True, help="Link to data; do not copy it."),
    click.option("--in-place", is_flag=True, help="Run in the current folder, with no snapshot."),
    click.option("--after", metavar="ID", multiple=True, shell_complete=complete_task, help="Start after this task."),
    click.option("--timeout", "timeout_s", type=parse_duration, metavar="TIME", help="Time limit, such as 90s or 2h."),
    click.option("--retries", type=click.IntRange(0), metavar="N", help="Run it again after a failure, N times."),
    click.option("--sweep", metavar="KEY=A,B", multiple=True, help="One task for each value, put in for {KEY}."),
    click.argument("arguments", metavar="SCRIPT [ARGS]...", nargs=-1, required=True, type=click.Path(readable=False)),
)


def _task_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command(context_settings=_SETTINGS)
@_task_options
def run(**options: Any) -> None:
    """Run a task from the current folder, and watch it.

    The task gets a snapshot of the project, edits and untracked files included, and an environment built for it. Its
    output goes to stdout, and its exit code is this command's. Ctrl-C aborts it; closing the terminal does not.

    \b
      task-agent run train.py --lr 0.1
      task-agent run --gpus 2 -m torch.distributed.run --nproc-per-node 2 train.py
      task-agent run --link data -- make evaluate
    """
    from task_agent.cli.following import follow_to_the_end

    client = Client(if_stopped=IfStopped.START, notify=say)
    tasks = client.submit(_parse(**options), Path.cwd())
    sys.exit(follow_to_the_end(client, tasks))


@click.command(context_settings=_SETTINGS)
@_task_options
def submit(**options: Any) -> None:
    """Queue a task as `run` does, and print its id.

    \b
      task-agent submit --sweep lr=0.1,0.01 --sweep seed=1,2,3 train.py --lr {lr} --seed {seed}
      task-agent submit --after "$(task-agent submit train.py)" evaluate.py
    """
    tasks = Client(if_stopped=IfStopped.START, notify=say).submit(_parse(**options), Path.cwd())
    click.echo("\n".join(tasks))


def _parse(env: tuple[str, ...], sweep: tuple[str, ...], **others: Any) -> TaskOptions:
    assignments = (text.partition("=") for text in env)
    variables = {name: value if equals else None for name, equals, value in assignments}
    grid: dict[str, tuple[str, ...]] = {}
    for text in sweep:
        key, _, values = text.partition("=")
        if not (re.fullmatch(r"[\w.-]+", key) and values) or key in grid:
            raise InvalidSpec(f"--sweep {text} is not a new KEY=A,B", "write it as in --sweep lr=0.1,0.01")
        grid[key] = _sweep_values(values)
    return TaskOptions(env=variables, sweep=grid, **others)


def _sweep_values(text: str) -> tuple[str, ...]:
    """Split at commas. One in brackets belongs to its value, as in layers=[64,64],[128]."""
    values: list[str] = []
    is_open = False
    for part in text.strip(", ").split(","):
        values.append(f"{values.pop()},{part}" if is_open else part)
        is_open = sum(map(values[-1].count, "[({")) > sum(map(values[-1].count, "])}"))
    if is_open:
        raise InvalidSpec(f"--sweep: a bracket is left open in {values[-1]}", "close it, and quote a list with spaces")
    return tuple(value.strip() for value in values)
