"""`docker run` arguments as people write them, read into typed values that belong to no engine."""

import csv
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

from task_agent.model.errors import InvalidSpec


class Mount(NamedTuple):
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


def _switch(text: str) -> bool:
    return _match("true|false|1|0", text.lower(), "true or false")[0] in ("true", "1")


def _word(text: str) -> str:
    return _match(r"[^\s-]\S*", text, "one word")[0]


def _path(text: str) -> str:
    return _match("/.*", text, "/an/absolute/path")[0]


def _integer(text: str) -> int:
    return int(_match(r"-?\d{1,18}", text, "100")[0])


def _cpus(text: str) -> float:
    return float(_match(r"\d{1,6}(\.\d*)?|\.\d+", text, "1.5")[0])


def _size(text: str) -> int:
    if text == "-1":
        return -1
    number, unit = _match(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)i?b?", text.lower(), "512m or 8g").groups()
    return int(float(number) * (1 << 10 * " kmgt".index(unit or " ")))


def _variable(text: str) -> tuple[str, str | None]:
    match = _match(r"([^=\s]+)(?:=(.*))?", text, "NAME=VALUE")
    return match[1], match[2]


def _pair(text: str) -> tuple[str, str]:
    name, value = _variable(text)
    return name, value or ""


def _host(text: str) -> tuple[str, str]:
    match = _match(r"([\w.-]+)[:=](\S+)", text, "NAME:ADDRESS")
    return match[1], match[2]


def _ulimit(text: str) -> Ulimit:
    name, soft, hard = _match(r"([a-z]+)=(-?\d{1,19})(?::(-?\d{1,19}))?", text, "nofile=1024:4096").groups()
    return Ulimit(name, int(soft), int(hard or soft))


def _device(text: str) -> Device:
    source, target, permissions = _match(r"([^:]+)(?::(/[^:]*))?(?::([rwm]+))?", text, "/dev/fuse").groups()
    return Device(source, target or source, permissions or "rwm")


def _ports(text: str) -> tuple[Port, ...]:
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


def _volume(text: str) -> Mount:
    source, target, modes = _match(r"(?:([^:]+):)?(/[^:]*)(?::([\w,]+))?", text, "/data:/data:ro").groups("")
    if not source and modes:
        raise ValueError("write it like /data:/data:ro")
    options = [mode for mode in modes.split(",") if mode not in ("", "ro", "rw", *_NO_EFFECT_ON_LINUX)]
    if unknown := set(options) - _VOLUME_OPTIONS:
        raise ValueError(f"the option {min(unknown)!r} is not supported")
    named = not source or re.fullmatch(_VOLUME_NAME, source, re.ASCII)
    return Mount("volume" if named else "bind", source, target, "ro" in modes.split(","), tuple(options))


def _tmpfs(text: str) -> Mount:
    target, _, options = text.partition(":")
    return Mount("tmpfs", "", _path(target), options=tuple(filter(None, options.split(","))))


def _mount(text: str) -> Mount:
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
                read_only = not equals or _switch(value)
            case "bind-propagation" if value in _VOLUME_OPTIONS:
                options.append(value)
            case "tmpfs-size":
                options.append(f"size={_size(value)}")
            case "tmpfs-mode":
                options.append(f"mode={_match('[0-7]{3,4}', value, '1777')[0]}")
            case "consistency":
                pass
            case _:
                raise ValueError(f"the option {key!r} is not supported")
    _match("/.*", target, "type=bind,source=/data,target=/data")
    if kind == "bind" and source:
        return Mount("bind", source, target, read_only, tuple(options))
    if kind == "volume" and re.fullmatch(f"({_VOLUME_NAME})?", source, re.ASCII):
        return Mount("volume", source, target, read_only, tuple(options))
    if kind == "tmpfs" and not source:
        return Mount("tmpfs", "", target, read_only, tuple(options))
    raise ValueError("write it like type=bind,source=/data,target=/data")


class Flag(NamedTuple):
    key: str  # the SDKs' keyword for it, where they have one; empty if it changes nothing for a task
    read: Callable[[str], Any]
    many: bool = False
    privileged: bool = False  # whatever its value, it reaches into the host


FLAGS = {
    "--add-host": Flag("extra_hosts", _host, many=True),
    "--cap-add": Flag("cap_add", _word, many=True, privileged=True),
    "--cap-drop": Flag("cap_drop", _word, many=True),
    "--cgroup-parent": Flag("cgroup_parent", _word, privileged=True),
    "--cpu-period": Flag("cpu_period", _integer),
    "--cpu-quota": Flag("cpu_quota", _integer),
    "--cpu-shares": Flag("cpu_shares", _integer),
    "--cpus": Flag("cpus", _cpus),
    "--cpuset-cpus": Flag("cpuset_cpus", _word),
    "--cpuset-mems": Flag("cpuset_mems", _word),
    "--detach": Flag("", _switch),
    "--device": Flag("devices", _device, many=True, privileged=True),
    "--dns": Flag("dns", _word, many=True),
    "--dns-option": Flag("dns_opt", _word, many=True),
    "--dns-search": Flag("dns_search", _word, many=True),
    "--entrypoint": Flag("entrypoint", str),
    "--env": Flag("environment", _variable, many=True),
    "--env-file": Flag("env_files", str, many=True),
    "--gpus": Flag("", str),
    "--group-add": Flag("group_add", _word, many=True),
    "--hostname": Flag("hostname", _word),
    "--init": Flag("", _switch),
    "--interactive": Flag("", _switch),
    "--ipc": Flag("ipc_mode", _word),
    "--label": Flag("labels", _pair, many=True),
    "--memory": Flag("mem_limit", _size),
    "--memory-reservation": Flag("mem_reservation", _size),
    "--memory-swap": Flag("memswap_limit", _size),
    "--mount": Flag("mounts", _mount, many=True),
    "--name": Flag("", _word),
    "--network": Flag("network_mode", _word),
    "--pid": Flag("pid_mode", _word, privileged=True),
    "--pids-limit": Flag("pids_limit", _integer),
    "--privileged": Flag("privileged", _switch, privileged=True),
    "--publish": Flag("ports", _ports, many=True),
    "--pull": Flag("pull", lambda text: _match("always|missing|never", text, "always, missing or never")[0]),
    "--read-only": Flag("read_only", _switch),
    "--rm": Flag("", _switch),
    "--runtime": Flag("runtime", _word),
    "--security-opt": Flag("security_opt", _word, many=True, privileged=True),
    "--shm-size": Flag("shm_size", _size),
    "--sysctl": Flag("sysctls", _pair, many=True, privileged=True),
    "--tmpfs": Flag("mounts", _tmpfs, many=True),
    "--tty": Flag("", _switch),
    "--ulimit": Flag("ulimits", _ulimit, many=True),
    "--user": Flag("user", _word),
    "--userns": Flag("userns_mode", _word, privileged=True),
    "--uts": Flag("uts_mode", _word, privileged=True),
    "--volume": Flag("mounts", _volume, many=True),
    "--volumes-from": Flag("volumes_from", _word, many=True, privileged=True),
    "--workdir": Flag("", str),
}
_ALIASES = {
    "-c": "--cpu-shares",
    "-d": "--detach",
    "-e": "--env",
    "-h": "--hostname",
    "-i": "--interactive",
    "-l": "--label",
    "-m": "--memory",
    "-p": "--publish",
    "-t": "--tty",
    "-u": "--user",
    "-v": "--volume",
    "-w": "--workdir",
    "--dns-opt": "--dns-option",
    "--net": "--network",
}
# Values that may hold spaces: any text, and paths, which end where the next flag begins.
_FREE_TEXT = {"--entrypoint", "--env", "--label", "--sysctl"}
_PATHS = {"--env-file", "--mount", "--volume", "--workdir"}


class Argument(NamedTuple):
    flag: str  # its long name, a key of FLAGS
    text: str  # its value as written
    value: Any

    def __str__(self) -> str:
        return shlex.quote(f"{self.flag}={self.text}")


def long_name(flag: str) -> str:
    """`--env` for any of `-e`, `e`, `env` and `--env`."""
    bare = flag.lstrip("-")
    dashed = f"-{bare}" if len(bare) == 1 else f"--{bare}"
    return _ALIASES.get(dashed, dashed)


def parse(written: str | Iterable[str]) -> list[Argument]:
    """From one command line, or from a list whose items are single words or a flag with its value."""
    pending = (_split(written) if isinstance(written, str) else list(written))[::-1]
    arguments = []
    while pending:
        word = pending.pop().lstrip()
        if not word:
            continue
        if not (match := re.fullmatch(r"(--[^=\s]+|-[a-zA-Z])(.*)", word, re.DOTALL)):
            raise InvalidSpec(
                f"{word.partition('=')[0]!r} among the container's arguments is no flag",
                "quote a value that holds spaces; the image and the command are given elsewhere",
            )
        name, rest = _ALIASES.get(match[1], match[1]), match[2]
        if name not in FLAGS:
            close = get_close_matches(name, FLAGS, 1, 0.8)
            hint = f"did you mean {close[0]}?" if close else f"these are: {', '.join(FLAGS)}"
            raise InvalidSpec(f"the container argument {match[1]!r} is not supported", hint)
        if rest[:1].isspace() or (
            name not in _FREE_TEXT and re.search(r"\s--?[a-z]" if name in _PATHS else r"\s", rest)
        ):
            first, *others = _split(word)
            pending += others[::-1]
            rest = first[len(match[1]) :]
        if FLAGS[name].read is _switch and not rest.startswith("="):
            pending += [f"-{rest}"] if rest else []  # as in -it
            text = "true"
        elif rest:
            text = rest.removeprefix("=")
        elif pending:
            text = pending.pop()
        else:
            raise InvalidSpec(f"the container argument {name} lacks its value")
        arguments.append(read(name, text))
    return arguments


def read(flag: str, text: str) -> Argument:
    try:
        if "\0" in text:
            raise ValueError("it holds a NUL character")
        return Argument(flag, text, FLAGS[flag].read(text))
    except (ValueError, csv.Error) as error:
        shown = text.partition("=")[0] if flag == "--env" else text
        raise InvalidSpec(f"the container argument {flag} cannot be {shown!r}", str(error)) from None


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise InvalidSpec(f"the container's arguments cannot be split into words: {error}") from None


def by_key(arguments: Iterable[Argument]) -> dict[str, Any]:
    """For each `Flag.key`, the last value, or the list of all where the flag may be repeated."""
    values: dict[str, Any] = {}
    for argument in arguments:
        flag = FLAGS[argument.flag]
        if flag.many:
            values.setdefault(flag.key, []).append(argument.value)
        elif flag.key:
            values[flag.key] = argument.value
    return values
