"""From the options of `run` and `submit` to a task's spec."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from task_agent.cli.completion import complete_queue, complete_task
from task_agent.model.errors import InvalidSpec
from task_agent.model.secrets import mask_secrets, secrets_in
from task_agent.model.task import Command, ContainerRequest, Requirements, TaskSpec
from task_agent.model.units import parse_duration

_OPTIONS = (
    click.option("-m", "module", is_flag=True, help="The first argument is a module, as with `python -m`."),
    click.option("--queue", "-q", metavar="NAME", shell_complete=complete_queue, help="[default: default]"),
    click.option("--name", metavar="TEXT", help="What `ls` calls it.  [default: the command]"),
    click.option("--package", "packages", metavar="SPEC", multiple=True, help="Install this package. Repeatable."),
    click.option("--requirements", type=click.Path(dir_okay=False), help="In place of the project's own list."),
    click.option("--python", metavar="X.Y", help="The version of Python."),
    click.option("--gpus", type=click.IntRange(0), metavar="N", help="How many GPUs; 0 for none."),
    click.option("--image", metavar="IMAGE", default="", help="The container image, on a queue that runs them."),
    click.option("--env", "-e", metavar="K=V", multiple=True, help="Set a variable; K alone passes yours on."),
    click.option("--repo", metavar="URL", help="Run this repository, not the current folder."),
    click.option("--commit", metavar="SHA", default="", help="With --repo: a commit or a tag."),
    click.option("--branch", metavar="NAME", default="", help="With --repo.  [default: the remote's]"),
    click.option("--link", "links", type=click.Path(exists=True), multiple=True, help="Link to data; do not copy it."),
    click.option("--in-place", is_flag=True, help="Run in the current folder, with no snapshot."),
    click.option("--after", metavar="ID", multiple=True, shell_complete=complete_task, help="Once that has completed."),
    click.option("--timeout", type=parse_duration, metavar="TIME", help="Stop it after this long: 90s or 2h."),
    click.option("--retries", type=click.IntRange(0), metavar="N", help="Run it again after a failure, N times."),
    click.option("--sweep", metavar="KEY=A,B", multiple=True, help="One task for each value, put in for {KEY}."),
    click.argument("arguments", metavar="SCRIPT [ARGS]...", nargs=-1, required=True, type=click.Path(readable=False)),
)


def task_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class TaskOptions(Struct, frozen=True):
    module: bool
    queue: str | None
    name: str | None
    packages: tuple[str, ...]
    requirements: str | None
    python: str | None
    gpus: int | None
    image: str
    env: tuple[str, ...]
    repo: str | None
    commit: str
    branch: str
    links: tuple[str, ...]
    in_place: bool
    after: tuple[str, ...]
    timeout: float | None
    retries: int | None
    sweep: tuple[str, ...]
    arguments: tuple[str, ...]

    def __post_init__(self) -> None:
        if (self.commit or self.branch) and not self.repo:
            raise InvalidSpec("--commit and --branch choose within --repo", "add --repo URL; `--repo .` is this one")
        if self.repo and self.in_place:
            raise InvalidSpec("--repo and --in-place name different code", "leave one out")
        if self.python and not re.fullmatch(r"3\.\d+(\.\d+)?", self.python):
            raise InvalidSpec(f"--python {self.python} is not a version of Python 3", "write it as in --python 3.12")

    @property
    def script(self) -> str | None:
        """The project's file that the command runs, if it names one."""
        first = self.arguments[0]
        is_here = not os.path.isabs(first) and os.path.isfile(first) and ("/" in first or not shutil.which(first))
        return first if not self.module and (first.endswith((".py", ".sh")) or is_here) else None

    def spec(self) -> TaskSpec:
        """Without the code, and what depends on where that is."""
        shown = [*(["-m"] if self.module else []), *self.arguments]
        environment = self._environment()
        secrets = list(secrets_in((self.arguments, environment)))
        return TaskSpec(
            name=mask_secrets(self.name, secrets) if self.name else mask_secrets(shlex.join(shown), secrets)[:200],
            command=self._command(),
            requirements=Requirements(self.python, self.packages, activated=_activated_python()),
            container=ContainerRequest(self.image),
            environment=environment,
            gpus=self.gpus,
            timeout_s=self.timeout,
            retries=self.retries,
        )

    def grid(self) -> dict[str, tuple[str, ...]]:
        grid: dict[str, tuple[str, ...]] = {}
        for text in self.sweep:
            key, _, values = text.partition("=")
            if not (re.fullmatch(r"[\w.-]+", key) and values) or key in grid:
                raise InvalidSpec(f"--sweep {text} is not a new KEY=A,B", "write it as in --sweep lr=0.1,0.01")
            grid[key] = _sweep_values(values)
        return grid

    def _command(self) -> Command:
        script, (first, *rest) = self.script, self.arguments
        if self.module:
            return Command("python", ("-m", *self.arguments))
        if script is None:
            return Command("program", self.arguments)
        if first.startswith("-") or ("/" not in first and not first.endswith((".py", ".sh"))):
            first = f"./{first}"
        if first.endswith(".sh"):
            return Command("program", ("bash", first, *rest))
        if first.endswith(".py"):
            return Command("python", (first, *rest))
        if first.endswith(".ipynb"):
            hint = f"run it with: task-agent run --package papermill --package ipykernel -- papermill {first} out.ipynb"
            raise InvalidSpec(f"{script} is a notebook", hint)
        if not os.access(first, os.X_OK):
            raise InvalidSpec(f"{script} is not executable", f"name its interpreter, as in: -- python {script}")
        return Command("program", (first, *rest))

    def _environment(self) -> dict[str, str]:
        environment = {}
        for text in self.env:
            name, given, value = text.partition("=")
            if not name or not (given or name in os.environ):
                raise InvalidSpec(
                    f"--env {name}: you have no such variable", f"export it, or write --env {name or 'K'}=VALUE"
                )
            if name == "CUDA_VISIBLE_DEVICES":
                raise InvalidSpec("a task sees the GPUs that are leased for it", "use --gpus N, or another --queue")
            environment[name] = value if given else os.environ[name]
        return environment


def _sweep_values(text: str) -> tuple[str, ...]:
    """A comma in brackets belongs to its value, as in layers=[64,64],[128]."""
    values: list[str] = []
    is_open = False
    for part in text.strip(", ").split(","):
        values.append(f"{values.pop()},{part}" if is_open else part)
        is_open = sum(map(values[-1].count, "[({")) > sum(map(values[-1].count, "])}"))
    if is_open:
        raise InvalidSpec(f"--sweep: a bracket is left open in {values[-1]}", "close it, and quote a list with spaces")
    return tuple(value.strip() for value in values)


def _activated_python() -> str | None:
    """Of two environments that are both activated, the one whose python the shell would run."""
    prefixes = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    found = [python for prefix in prefixes if (python := Path(prefix, "bin/python")).exists()]
    on_path = os.get_exec_path()
    found.sort(key=lambda python: on_path.index(str(python.parent)) if str(python.parent) in on_path else sys.maxsize)
    return str(found[0]) if found else None
