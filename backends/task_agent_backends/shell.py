"""Writing shell code in which every value stays text."""

import re
import shlex
from collections.abc import Mapping

from task_agent.backend import InvalidSpec


def exports(variables: Mapping[str, str]) -> str:
    """Return the lines that set these variables. In a file, the values stay out of argv and of cluster records."""
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InvalidSpec(f"{name!r} cannot name a variable on this backend", "use letters, digits and _")
    return "".join(command_line("export", f"{name}={value}") for name, value in variables.items())


def command_line(*words: object) -> str:
    """Return one command, quoted and with a newline."""
    text = shlex.join(map(str, words))
    if "\0" in text:
        raise InvalidSpec("the task's command or variables hold a NUL character", "remove it")
    return text + "\n"
