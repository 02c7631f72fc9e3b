"""The syntax of clearml-agent's command line that click lacks: @file, abbreviated flags, flags with many values."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from task_agent.model.errors import InvalidSpec


def normalise(args: Sequence[str]) -> list[str]:
    """Expand @file, and move --config-file and --debug from before the command to just after it."""
    rest = [word for arg in args for word in (_from_file(Path(arg[1:])) if arg.startswith("@") else [arg])]
    moved: list[str] = []
    while rest:
        flag = rest[0].partition("=")[0]
        if flag == "-d" or (len(flag) > 2 and "--debug".startswith(flag)):
            moved.append("--debug")
            del rest[0]
        elif len(flag) > 2 and "--config-file".startswith(flag):
            _, joined, value = rest.pop(0).partition("=")
            moved.append("--config-file")
            if joined or rest:
                moved.append(value if joined else rest.pop(0))
        else:
            break
    return [*rest[:1], *moved, *rest[1:]]


def _from_file(path: Path) -> list[str]:
    """Read the arguments in a file, where each line is one argument, or a flag with its values."""
    try:
        lines = filter(None, map(str.strip, path.expanduser().read_text(encoding="utf-8-sig").splitlines()))
        return [word for line in lines for word in (shlex.split(line) if re.match(r"-[\w-]+\s", line) else [line])]
    except (OSError, ValueError) as error:
        hint = "@FILE names a file of arguments; write a value that begins with @ as --flag=@value"
        raise InvalidSpec(f"cannot read the arguments of @FILE: {getattr(error, 'strerror', error)}", hint) from error


class MultiWordOption(click.Option):
    """An option that takes every word up to the next flag. Its value is a list, or None if it is not given."""

    def __init__(self, names: Sequence[str], open_ended: bool = False, **options: Any) -> None:
        super().__init__(names, multiple=True, callback=self._join, **options)
        self.open_ended = open_ended  # after its first word it also takes flags that the command does not know

    @staticmethod
    def _join(context: click.Context, option: click.Parameter, packed: Sequence[str]) -> list[str] | None:
        return [word for words in packed for word in json.loads(words)] if packed else None


class CompatCommand(click.Command):
    """A command that accepts abbreviated flags and MultiWordOption, as clearml-agent's argparse does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name: option for option in self.get_params(ctx) for name in option.opts if name.startswith("-")}

        def full_name(arg: str) -> str | None:
            flag = arg.partition("=")[0]
            if flag in options or not flag.startswith("--") or flag == "--":
                return flag if flag in options else None
            matches = [name for name in options if name.startswith(flag)]
            if len(matches) > 1:
                raise click.UsageError(f"{flag} could be {' or '.join(matches)}", ctx)
            return matches[0] if matches else None

        rest, parsed = list(args), []
        while rest:
            arg = rest.pop(0)
            name = full_name(arg)
            option = options.get(name or "")
            _, joined, value = arg.partition("=")
            if isinstance(option, MultiWordOption):
                words = [value] if joined else []
                while rest and not full_name(rest[0]):
                    if rest[0].startswith("-") and " " not in rest[0] and not (option.open_ended and words):
                        break
                    words.append(rest.pop(0))
                parsed.append(f"{name}={json.dumps(words)}")  # as one value, since click has no variable count
            else:
                parsed.append(f"{name}{joined}{value}" if name else arg)
                if isinstance(option, click.Option) and not (joined or option.is_flag or option.count) and rest:
                    parsed.append(rest.pop(0))  # a value is never taken for a flag
        return super().parse_args(ctx, parsed)
