"""Finding the secrets in what a task is given, and masking them in text."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from msgspec import to_builtins
from msgspec.structs import replace

from task_agent.model.secret_names import looks_secret, may_name_secret
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec

# Shorter values ("1", "yes") would blank out ordinary text, and give the secret away by where they did.
MIN_SECRET_LENGTH = 4
MASK = "********"
_MIN_LINE_LENGTH = 16  # of one line of a key that spans several

_URL_PASSWORD = re.compile(r"(?<=://)([^/@:\s]*:)([^/\s]+)(?=@)|(?<=https://)()([^/@:\s]{16,})(?=@)")
# NAME=VALUE, "NAME": "VALUE", --NAME VALUE, or an HTTP header. The value is a lookahead, as more may be in it.
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w.-])(?:([\w.-]+)(?:=|["']\s*:\s*(?=["']))|(--[\w.-]+)[ ]+(?!-)|(Authorization):[ ]*\w+[ ]+)"""
    r"""(?="([^"]*)"|'([^']*)'|([^\s"'`][^\s`]*))"""
)
# References to a value, which are no secret themselves: a sweep's {key}, $TOKEN, $(cat file) or os.environ.
_PLACEHOLDER = r"\{[\w.-]+\}"
_EXPANSION = r"\$[A-Z_]+\W*$|\$[({]|os\.\w+[.\[(]"


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Yield the secrets in plain data: values under secret-looking names, also within text, and passwords in URLs.

    Args:
        value: A string, or lists and mappings of them. A list is read as a command's arguments.
        name: The name under which `value` is kept, such as a variable's.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        yield from _secret_arguments(value)
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str):
        if looks_secret(name, value):
            yield value
        yield from _secrets_in_text(value)


def _secret_arguments(arguments: Sequence[Any]) -> Iterator[str]:
    """Yield the values of `--password VALUE` and `--password=VALUE`, whatever spaces and quotes they hold."""
    option = ""
    for argument in arguments:
        if not isinstance(argument, str):
            continue
        if option and not argument.startswith("--") and _is_literal_secret(option, argument):
            yield argument
        name, equals, assigned = argument.partition("=")
        is_script = option.endswith("c") and not option.startswith("--")  # sh -c 'TOKEN=x python train.py'
        if equals and " " not in name and not is_script and _is_literal_secret(name, assigned):
            yield assigned
        option = argument if argument.startswith("-") and not equals else ""


def _secrets_in_text(text: str) -> Iterator[str]:
    for match in _NAMED_IN_TEXT.finditer(text):
        name, in_quotes, bare = match[1] or match[2] or match[3], match[4] or match[5] or "", match[6] or ""
        # A bare value may run on into the next parameter of a URL, or into the next command.
        for value in (in_quotes, bare.rstrip("\"'"), re.split(r"[&;,)]", bare)[0].rstrip("\"'")):
            if _is_literal_secret(name, value) and not re.match(_EXPANSION, value):
                yield value
    for match in _URL_PASSWORD.finditer(text):
        password = match[2] or match[4]
        yield from (password, unquote(password))


def _is_literal_secret(name: str, value: str) -> bool:
    return looks_secret(name, value) and not re.fullmatch(_PLACEHOLDER, value)


def task_secrets(spec: TaskSpec) -> set[str]:
    """Return the secrets that appear anywhere in a task's spec."""
    code = (getattr(spec.code, "url", None), getattr(spec.code, "origin", None))
    given = (spec.command.args, spec.environment, spec.container.arguments, to_builtins(spec.requirements), code)
    return {*spec.secrets, *secrets_in(given)}


def known_secrets(spec: TaskSpec, queue: QueueSettings) -> set[str]:
    """Return the secrets that an attempt is given by its task and by its queue."""
    return {*task_secrets(spec), *secrets_in(to_builtins(queue))}


def without_secrets_in_name(spec: TaskSpec, sweep_values: Mapping[str, str] = {}) -> TaskSpec:
    """Return the task with the secrets in its name masked, and with those among `sweep_values` added to `secrets`."""
    given = (*spec.command.args, *spec.environment, *spec.environment.values(), *sweep_values, *sweep_values.values())
    if not (spec.secrets or any(map(_may_contain_secret, given))):  # a sweep asks this of up to 100,000 tasks
        return spec
    spec = replace(spec, secrets=(*spec.secrets, *secrets_in(sweep_values)))
    return replace(spec, name=mask_secrets(spec.name, task_secrets(spec)))


@lru_cache(maxsize=1024)
def _may_contain_secret(text: str) -> bool:
    return "@" in text or any(map(may_name_secret, re.findall(r"[A-Za-z][\w.-]*", text)))


@lru_cache(maxsize=1024)
def printed_forms(secret: str) -> frozenset[str]:
    """Return the ways in which programs print a secret: as it is, trimmed, line by line, and escaped."""
    # A key that spans lines is often printed with other line ends, or indented.
    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= _MIN_LINE_LENGTH]
    plain = {secret, secret.strip(), secret.strip().strip("\"'"), *lines}
    escaped = {form for text in plain if len(text) >= MIN_SECRET_LENGTH for form in (text, *_escaped(text))}
    # Twice, as when an exception's repr() holds a JSON body.
    return frozenset({*escaped, *(form for text in escaped for form in _string_literals(text))})


def _escaped(text: str) -> list[str]:
    data = os.fsencode(text)
    markup = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return [
        *_string_literals(text),
        quote(data),
        quote(data, safe=""),
        quote_plus(data),
        text.replace("'", "'\"'\"'"),  # shlex.quote
        text.replace("'", "'\\''"),  # set -x
        text.replace("'", "''"),  # YAML and SQL
        re.sub(r"[^\w%+./:=@~#-]", r"\\\g<0>", text),  # printf %q
        markup,
        markup.replace('"', "&quot;").replace("'", "&#x27;"),
    ]


def _string_literals(text: str) -> list[str]:
    """Return what stands between the quotes in Python's and JSON's string literals."""
    literals = [repr(text), ascii(text), repr(os.fsencode(text))[1:]]
    literals += [json.dumps(text), json.dumps(text, ensure_ascii=False)]
    # Python escapes a single quote only if the string around the secret also holds a double one.
    return [*(literal[1:-1] for literal in literals), repr(f'"{text}')[2:-1]]


def mask_secrets(value: Any, known: Iterable[str] = ()) -> Any:
    """Return a copy of plain data, or of one string, with the secrets found in it and the `known` ones masked."""
    forms = {form for secret in {*secrets_in(value), *known} for form in printed_forms(secret)}
    longest_first = sorted(forms, key=len, reverse=True)

    def walk(item: Any, name: str) -> Any:
        if isinstance(item, Mapping):
            return {key: walk(inner, str(key)) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [walk(inner, name) for inner in item]
        if not isinstance(item, str):
            return item
        if looks_secret(name, item):
            return MASK
        for form in longest_first:
            item = item.replace(form, MASK)
        return item

    return walk(value, "")
