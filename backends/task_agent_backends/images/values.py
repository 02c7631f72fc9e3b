"""Parsers for the values of `docker run` flags. Each raises ValueError, with an example, if the text is wrong."""

import csv
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from task_agent.backend import parse_size


class ContainerMount(NamedTuple):
    kind: Literal["bind", "volume", "tmpfs"]
    source: str  # a path, a volume's name, or nothing for a tmpfs or an anonymous volume
    target: str
    read_only: bool = False
    options: tuple[str, ...] = ()  # as `-v` or `--tmpfs` spell them: z, rslave, size=1024


class Port(NamedTuple):
    address: str
    host: int | None  # None: any free port
    container: int
    protocol: str


class Device(NamedTuple):
    source: str
    target: str
    permissions: str


class Ulimit(NamedTuple):
    name: str
    soft: int
    hard: int


def _match(pattern: str, text: str, example: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
        return match
    raise ValueError(f"write it like {example}")


def switch(text: str) -> bool:
    return _match("true|false|1|0", text.lower(), "true or false")[0] in ("true", "1")


def word(text: str) -> str:
    return _match(r"[^\s-]\S*", text, "one word")[0]


def integer(text: str) -> int:
    return int(_match(r"-?\d{1,18}", text, "100")[0])


def cpus(text: str) -> float:
    return float(_match(r"\d{1,6}(\.\d*)?|\.\d+", text, "1.5")[0])


def size(text: str) -> int:
    return -1 if text == "-1" else parse_size(text)


def pull_policy(text: str) -> str:
    return _match("always|missing|never", text, "always, missing or never")[0]


def variable(text: str) -> tuple[str, str | None]:
    match = _match(r"([^=\s]+)(?:=(.*))?", text, "NAME=VALUE")
    return match[1], match[2]


def pair(text: str) -> tuple[str, str]:
    name, value = variable(text)
    return name, value or ""


def host(text: str) -> tuple[str, str]:
    match = _match(r"([\w.-]+)[:=](\S+)", text, "NAME:ADDRESS")
    return match[1], match[2]


def ulimit(text: str) -> Ulimit:
    name, soft, hard = _match(r"([a-z]+)=(-?\d{1,19})(?::(-?\d{1,19}))?", text, "nofile=1024:4096").groups()
    return Ulimit(name, int(soft), int(hard or soft))


def device(text: str) -> Device:
    source, target, permissions = _match(r"([^:]+)(?::(/[^:]*))?(?::([rwm]+))?", text, "/dev/fuse").groups()
    return Device(source, target or source, permissions or "rwm")


def ports(text: str) -> tuple[Port, ...]:
    def numbers(span: str) -> range:
        first, _, last = span.partition("-")
        if not 0 < int(first) <= int(last or first) < 65536:
            raise ValueError("ports go from 1 to 65535")
        return range(int(first), int(last or first) + 1)

    span = r"\d{1,5}(?:-\d{1,5})?"
    pattern = rf"(?:(?:([\d.]+|\[[\da-fA-F:]+\]):)?({span})?:)?({span})(?:/(tcp|udp|sctp))?"
    address, outer, inner, protocol = _match(pattern, text, "8080:80").groups("")
    inside = numbers(inner)
    outside: Sequence[int | None] = numbers(outer) if outer.strip("0") else [None] * len(inside)
    if len(outside) != len(inside):
        raise ValueError("the two ranges differ in length")
    return tuple(Port(address.strip("[]"), *pair, protocol or "tcp") for pair in zip(outside, inside, strict=True))


_VOLUME_NAME = r"[a-zA-Z0-9][\w.-]*"
_VOLUME_OPTIONS = {"z", "Z", "nocopy", "shared", "rshared", "slave", "rslave", "private", "rprivate"}
_NO_EFFECT_ON_LINUX = {"cached", "delegated", "consistent"}


def volume(text: str) -> ContainerMount:
    source, target, modes = _match(r"(?:([^:]+):)?(/[^:]*)(?::([\w,]+))?", text, "/data:/data:ro").groups("")
    if not source and modes:
        raise ValueError("write it like /data:/data:ro")
    options = [mode for mode in modes.split(",") if mode not in ("", "ro", "rw", *_NO_EFFECT_ON_LINUX)]
    if unknown := set(options) - _VOLUME_OPTIONS:
        raise ValueError(f"the option {min(unknown)!r} is not supported")
    named = not source or re.fullmatch(_VOLUME_NAME, source, re.ASCII)
    return ContainerMount("volume" if named else "bind", source, target, "ro" in modes.split(","), tuple(options))


def tmpfs(text: str) -> ContainerMount:
    target, modes = _match(r"(/[^:]*)(?::(.*))?", text, "/scratch:size=1g").groups("")
    options = tuple(mode for mode in modes.split(",") if mode not in ("", "ro", "rw"))
    return ContainerMount("tmpfs", "", target, "ro" in modes.split(","), options)


def mount(text: str) -> ContainerMount:
    kind, source, target, read_only, options = "volume", "", "", False, []
    for field in next(csv.reader([_match(r"[^\r\n]+", text, "type=bind,source=/data,target=/data")[0]])):
        key, equals, value = field.partition("=")
        match key.strip().lower():
            case "type":
                kind = value
            case "source" | "src":
                source = value
            case "target" | "destination" | "dst":
                target = value
            case "readonly" | "ro":
                read_only = not equals or switch(value)
            case "bind-propagation" if value in _VOLUME_OPTIONS:
                options.append(value)
            case "tmpfs-size":
                options.append(f"size={size(value)}")
            case "tmpfs-mode":
                options.append(f"mode={_match('[0-7]{3,4}', value, '1777')[0]}")
            case "consistency":
                pass
            case _:
                raise ValueError(f"the option {key!r} is not supported")
    _match("/.*", target, "type=bind,source=/data,target=/data")
    if kind == "bind" and source:
        return ContainerMount("bind", source, target, read_only, tuple(options))
    if kind == "volume" and re.fullmatch(f"({_VOLUME_NAME})?", source, re.ASCII):
        return ContainerMount("volume", source, target, read_only, tuple(options))
    if kind == "tmpfs" and not source:
        return ContainerMount("tmpfs", "", target, read_only, tuple(options))
    raise ValueError("write it like type=bind,source=/data,target=/data")
