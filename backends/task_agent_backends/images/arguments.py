"""Parsing `docker run` arguments as people write them, with the table of supported flags."""

import csv
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from task_agent.backend import InvalidSpec
from task_agent_backends.images import values


class Flag(NamedTuple):
    key: str | None  # its key in a container's spec, as the SDKs name it; None if the flag has no effect
    parse_value: Callable[[str], Any]
    many: bool = False  # it may be repeated
    privileged: bool = False  # whatever its value, it reaches into the host


FLAGS = {
    "--add-host": Flag("extra_hosts", values.host, many=True),
    "--cap-add": Flag("cap_add", values.word, many=True, privileged=True),
    "--cap-drop": Flag("cap_drop", values.word, many=True),
    "--cgroup-parent": Flag("cgroup_parent", values.word, privileged=True),
    "--cpu-period": Flag("cpu_period", values.integer),
    "--cpu-quota": Flag("cpu_quota", values.integer),
    "--cpu-shares": Flag("cpu_shares", values.integer),
    "--cpus": Flag("cpus", values.cpus),
    "--cpuset-cpus": Flag("cpuset_cpus", values.word),
    "--cpuset-mems": Flag("cpuset_mems", values.word),
    "--detach": Flag(None, values.switch),
    "--device": Flag("devices", values.device, many=True, privileged=True),
    "--dns": Flag("dns", values.word, many=True),
    "--dns-option": Flag("dns_opt", values.word, many=True),
    "--dns-search": Flag("dns_search", values.word, many=True),
    "--entrypoint": Flag("entrypoint", str),
    "--env": Flag("environment", values.variable, many=True),
    "--env-file": Flag("env_files", str, many=True),
    "--gpus": Flag(None, str),
    "--group-add": Flag("group_add", values.word, many=True),
    "--hostname": Flag("hostname", values.word),
    "--init": Flag(None, values.switch),
    "--interactive": Flag(None, values.switch),
    "--ipc": Flag("ipc_mode", values.word),
    "--label": Flag("labels", values.pair, many=True),
    "--memory": Flag("mem_limit", values.size),
    "--memory-reservation": Flag("mem_reservation", values.size),
    "--memory-swap": Flag("memswap_limit", values.size),
    "--mount": Flag("mounts", values.mount, many=True),
    "--name": Flag(None, values.word),
    "--network": Flag("network_mode", values.word),
    "--pid": Flag("pid_mode", values.word, privileged=True),
    "--pids-limit": Flag("pids_limit", values.integer),
    "--privileged": Flag("privileged", values.switch, privileged=True),
    "--publish": Flag("ports", values.ports, many=True),
    "--pull": Flag("pull", values.pull_policy),
    "--read-only": Flag("read_only", values.switch),
    "--rm": Flag(None, values.switch),
    "--runtime": Flag("runtime", values.word),
    "--security-opt": Flag("security_opt", values.word, many=True, privileged=True),
    "--shm-size": Flag("shm_size", values.size),
    "--sysctl": Flag("sysctls", values.pair, many=True, privileged=True),
    "--tmpfs": Flag("mounts", values.tmpfs, many=True),
    "--tty": Flag(None, values.switch),
    "--ulimit": Flag("ulimits", values.ulimit, many=True),
    "--user": Flag("user", values.word),
    "--userns": Flag("userns_mode", values.word, privileged=True),
    "--uts": Flag("uts_mode", values.word, privileged=True),
    "--volume": Flag("mounts", values.volume, many=True),
    "--volumes-from": Flag("volumes_from", values.word, many=True, privileged=True),
    "--workdir": Flag(None, str),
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


class Argument(NamedTuple):
    flag: str  # its long name, a key of FLAGS
    text: str  # its value as written
    value: Any

    def __str__(self) -> str:
        return shlex.quote(f"{self.flag}={self.text}")


def long_name(flag: str) -> str:
    """Return a flag's long name: `--env` for any of `-e`, `e`, `env` and `--env`."""
    bare = flag.lstrip("-")
    dashed = f"-{bare}" if len(bare) == 1 else f"--{bare}"
    return _ALIASES.get(dashed, dashed)


def parse_setting(written: str | Sequence[str]) -> list[Argument]:
    """Parse arguments from a queue file. Its lists are typed by hand, so a known flag ends even a variable's value."""
    if isinstance(written, str):
        return parse(written)
    words = []
    for item in written:
        first, *others = item.split() or [""]
        several = first.startswith("-") and any(word.partition("=")[0] in FLAGS | _ALIASES for word in others)
        words += _split(item) if several else [item]
    return parse(words)


def parse(written: str | Iterable[str]) -> list[Argument]:
    """Parse one command line, or a list whose items are single words or a flag with its value."""
    pending = (_split(written) if isinstance(written, str) else list(written))[::-1]
    arguments = []
    while pending:
        word = pending.pop().lstrip()
        if not word:
            continue
        flag, rest = _split_flag(word)
        name = _ALIASES.get(flag, flag)
        if _has_more_words(name, rest):
            first, *others = _split(word)
            pending += others[::-1]
            rest = first[len(flag) :]
        if FLAGS[name].parse_value is values.switch and not rest.startswith("="):
            pending += [f"-{rest}"] if rest else []  # as in -it
            text = "true"
        elif rest:
            text = rest.removeprefix("=")
        elif pending:
            text = pending.pop()
        else:
            raise InvalidSpec(f"the container argument {name} lacks its value")
        arguments.append(parse_argument(name, text))
    return arguments


def _split_flag(word: str) -> tuple[str, str]:
    """Split a word into the known flag that it begins with, and the rest."""
    match = re.fullmatch(r"(--[^=\s]+|-[a-zA-Z])(.*)", word, re.DOTALL)
    if not match:
        raise InvalidSpec(
            f"{word.partition('=')[0]!r} among the container's arguments is no flag",
            "quote a value that holds spaces; the image and the command are given elsewhere",
        )
    if match[1] not in FLAGS | _ALIASES:
        close = get_close_matches(match[1], FLAGS, 1, 0.8)
        hint = f"did you mean {close[0]}?" if close else f"these are: {', '.join(FLAGS)}"
        raise InvalidSpec(f"the container argument {match[1]!r} is not supported", hint)
    return match[1], match[2]


def _has_more_words(flag: str, rest: str) -> bool:
    """Return whether `rest` is more than the flag's value. Text may hold spaces; a path ends at the next flag."""
    if flag in ("--entrypoint", "--env", "--label", "--sysctl"):
        return rest[:1].isspace()
    is_path = flag in ("--env-file", "--mount", "--volume", "--workdir")
    return bool(re.search(r"^\s|\s--?[a-z]" if is_path else r"\s", rest))


def parse_argument(flag: str, text: str) -> Argument:
    """Parse the value of one flag, which is given by its long name."""
    try:
        if "\0" in text:
            raise ValueError("it holds a NUL character")
        return Argument(flag, text, FLAGS[flag].parse_value(text))
    except (ValueError, csv.Error) as error:
        shown = text.partition("=")[0] if flag == "--env" else text
        raise InvalidSpec(f"the container argument {flag} cannot be {shown!r}", str(error)) from None


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise InvalidSpec(f"the container's arguments cannot be split into words: {error}") from None


def by_key(arguments: Iterable[Argument]) -> dict[str, Any]:
    """Return the last value for each `Flag.key`, or a list of all values if the flag may be repeated."""
    found: dict[str, Any] = {}
    for argument in arguments:
        flag = FLAGS[argument.flag]
        if flag.key and flag.many:
            found.setdefault(flag.key, []).append(argument.value)
        elif flag.key:
            found[flag.key] = argument.value
    return found
