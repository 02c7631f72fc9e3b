"""A queue's keys, from whichever layers they come, to its QueueSettings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import reduce
from typing import Any

from msgspec.inspect import StructType, type_info

from task_agent.config.checking import Checker, convert, key_paths
from task_agent.config.hocon import merge
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import AgentSettings, QueueSettings
from task_agent.plugins import load_plugin, plugin_names

_GPU_KEYS = ("gpu_groups", "gpus_per_task", "max_gpus_per_task", "gpu_pool")
_NOT_KEYS = ("inherited", "sections")
_KINDS = ("source", "backend")


def queue_keys() -> list[str]:
    return [key for key in key_paths(type_info(QueueSettings)) if key not in _NOT_KEYS]


def check_queue_keys(data: Mapping[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    """One layer of a queue's keys, checked. The sections of plugins stay at the top, where files have them."""
    plugins = {name: kind for kind in _KINDS for name in plugin_names(kind)}
    options = {}
    for name in plugins.keys() & {*data, *(str(data.get(kind)) for kind in _KINDS)}:
        with suppress(InvalidConfig):  # a broken plugin disables its own queues, not the whole configuration
            options[name] = type_info(load_plugin(plugins[name], name).Options)
    own = [*queue_keys(), *plugins, *(key for name, kind in options.items() for key in key_paths(kind, f"{name}."))]
    places = {key: f"{key} in agent.conf" for key in key_paths(type_info(AgentSettings))}
    checker = Checker(origin, places | {prefix + key: prefix + key for key in own})
    queue_type = type_info(QueueSettings)
    assert isinstance(queue_type, StructType)
    types = {field.encode_name: field.type for field in queue_type.fields if field.name not in _NOT_KEYS} | options
    checked = {}
    for key, value in data.items():
        if key in types:
            checked[key] = checker.check(value, types[key], prefix + key)
        elif key not in plugins:
            raise checker.unknown(prefix + key)
    for kind in _KINDS:
        if kind in checked and checked[kind] not in (names := plugin_names(kind)):
            likely = get_close_matches(checked[kind].lower(), names, n=1)
            hint = f"did you mean {likely[0]}?" if likely else f"choose from {', '.join(names)}"
            raise InvalidConfig(f'{origin}: {prefix}{kind}: there is no {kind} "{checked[kind]}"', hint)
    return checked


def make_queue(data: Mapping[str, Any], origin: str, defaults: Mapping[str, Any] | None = None) -> QueueSettings:
    """`data` has a queue file's shape, and a `name`. `defaults` has been through `check_queue_keys`."""
    own = check_queue_keys(data, origin)
    chooses_gpus = any(key in own for key in _GPU_KEYS)
    defaults = {key: value for key, value in (defaults or {}).items() if not (chooses_gpus and key in _GPU_KEYS)}
    merged = reduce(merge, (defaults, _source_defaults(merge(defaults, own), origin), own))
    sections = {}
    for kind in _KINDS:
        for name in plugin_names(kind):
            section = merged.pop(name, None)
            if name == merged.get(kind) or section is not None:
                sections[name] = section or {}
    queue = convert({**merged, "sections": sections}, QueueSettings, origin)
    for kind, name in zip(_KINDS, (queue.source, queue.backend), strict=True):
        if plugin := _working_plugin(kind, name):
            convert(sections.get(name, {}), plugin.Options, origin, name)
    _check_rules(queue, origin)
    return queue


def _working_plugin(kind: str, name: str) -> Any:
    try:
        return load_plugin(kind, name)
    except InvalidConfig:
        return None


def _source_defaults(keys: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A source may have configuration of its own that says something about the queue, as clearml.conf does."""
    name = keys.get("source", "local")
    source = _working_plugin("source", name)
    if not hasattr(source, "queue_defaults"):
        return {}
    options = convert(keys.get(name, {}), source.Options, origin, name)
    return check_queue_keys(source.queue_defaults(options, keys.get("backend")), origin)


def _check_rules(queue: QueueSettings, origin: str) -> None:
    def refuse(key: str, problem: str, hint: str) -> InvalidConfig:
        return InvalidConfig(f"{origin}: {key}: {problem}", hint)

    if not queue.name or not queue.name.isprintable():
        raise refuse("name", "a queue's name must be printable text", 'write name = "train"')
    if not re.fullmatch(r"[\w.:,@-]{1,100}", queue.cpu_worker) or re.match(r"gpu\d", queue.cpu_worker):
        raise refuse("cpu_worker", "this cannot be a CPU worker's name", 'use letters and digits, as in "services"')
    if queue.gpu_groups and (queue.gpus_per_task or queue.gpu_pool):
        raise refuse("gpu_groups", "gpus_per_task or gpu_pool is set too", "keep one way of choosing GPUs")
    if queue.max_gpus_per_task and not (queue.gpu_pool and queue.max_gpus_per_task >= queue.gpus_per_task):
        raise refuse(
            "max_gpus_per_task", "it needs gpu_pool, and must be gpus_per_task or more", "correct or remove it"
        )
    for group in () if queue.gpu_groups == "auto" else (*queue.gpu_groups, *queue.gpu_pool):
        if not all(re.fullmatch(r"\d+(:\d+)?|(GPU|MIG)-[\w/-]+", gpu.strip()) for gpu in group.split(",")):
            hint = 'a group is "0", "0,1", UUIDs or MIG ids; gpu_groups = auto takes every GPU'
            raise refuse("gpu_pool" if queue.gpu_pool else "gpu_groups", f'"{group}" names no GPUs', hint)
    if queue.max_log_size < 1 << 16:
        raise refuse("max_log_size", "so small a limit would leave no log", 'write it as in max_log_size = "1GB"')
    for name, value in queue.environment.items():
        if re.search(rf"\$({re.escape(name)}\b|\{{{re.escape(name)}\}})", value):
            hint = f'close the quotes before it, as in {name} = "/more:"${{{name}}}'
            raise refuse(f"environment.{name}", f"${name} is not expanded within quotes", hint)
        if not name or "=" in name or "\0" in name + value:
            raise refuse("environment", f"{name!r} cannot be a variable", "write environment { NAME = value }")
