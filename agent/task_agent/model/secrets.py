"""Which values are secret, and how they are hidden."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from msgspec import to_builtins

from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec

# Shorter values ("1", "yes") would blank out ordinary text, and give the secret away by where they did.
MIN_SECRET_LENGTH = 4
HIDDEN = "********"
_SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase|(^|_)(token|pass|pat|key|apikey|credentials?|auth|connection_string)|_pwd)$"
    r"|(?-i:[a-z](Token|Key)$)"
    r"|(^|_)secret_(?!file|path|name|dir)",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(?<=://)([^/@:\s]*:)([^/\s]+)(?=@)|(?<=https://)()([^/@:\s]{16,})(?=@)")


def looks_secret(name: str, value: str) -> bool:
    is_path_or_switch = value.startswith(("/", "~/")) and name.upper().endswith("CREDENTIALS")
    is_path_or_switch |= value.lower() in ("", "true", "false", "none")
    return bool(_SECRET_NAME.search(name)) and not is_path_or_switch


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """The secrets in plain data: values under secret-looking names, in NAME=VALUE items, and passwords in URLs."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str):
        if looks_secret(name, value):
            yield value
        for key, assigned in re.findall(r"(?<!\w)(?=(\w+)=(\S+))", value):
            if looks_secret(key, assigned):
                yield assigned.strip("\"'")
        for match in _URL_PASSWORD.finditer(value):
            password = match[2] or match[4]
            yield from (password, unquote(password))


def hide(value: Any, known: Iterable[str] = ()) -> Any:
    """A copy of plain data (or of one string) that is fit to show."""
    secrets = sorted({s for s in (*secrets_in(value), *known) if len(s) >= MIN_SECRET_LENGTH}, key=len, reverse=True)

    def walk(item: Any, name: str) -> Any:
        if isinstance(item, Mapping):
            return {key: walk(inner, str(key)) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [walk(inner, name) for inner in item]
        if not isinstance(item, str):
            return item
        if looks_secret(name, item):
            return HIDDEN
        for secret in secrets:
            item = item.replace(secret, HIDDEN)
        return item

    return walk(value, "")


def known_secrets(spec: TaskSpec, queue: QueueSettings) -> set[str]:
    """All that an attempt is known to be given. Commands are left out: `--key=lr` is no secret."""
    code = (getattr(spec.code, "url", None), getattr(spec.code, "origin", None))
    given = (spec.environment, spec.container.arguments, spec.requirements, code, queue)
    return {*spec.secrets, *secrets_in(to_builtins(given))}
