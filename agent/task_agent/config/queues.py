"""Building a queue's settings from its layers: `defaults` in agent.conf, its source's defaults, and its own keys."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import reduce
from typing import Any

from msgspec.inspect import StructType, type_info

from task_agent.config.tree import merge
from task_agent.config.validation import Validator, convert, key_paths
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import AgentSettings, QueueSettings
from task_agent.plugins import load_plugin, plugin_names

_GPU_KEYS = ("gpu_groups", "gpus_per_task", "max_gpus_per_task", "gpu_pool")
_NOT_KEYS = ("inherited", "sections")
_PLUGIN_KINDS = ("source", "backend")


def queue_keys() -> list[str]:
    return [key for key in key_paths(type_info(QueueSettings)) if key not in _NOT_KEYS]


def validate_queue_keys(data: Mapping[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    """Return one layer of a queue's keys, validated and in a file's shape. Messages put `prefix` before each key."""
    plugins = {name: kind for kind in _PLUGIN_KINDS for name in plugin_names(kind)}
    options = {}
    for name in plugins.keys() & {*data, *(str(data.get(kind)) for kind in _PLUGIN_KINDS)}:
        if plugin := _working_plugin(plugins[name], name):
            options[name] = type_info(plugin.Options)
    own = [*queue_keys(), *plugins, *(key for name, kind in options.items() for key in key_paths(kind, f"{name}."))]
    suggestions = {key: f"{key} in agent.conf" for key in key_paths(type_info(AgentSettings))}
    validator = Validator(origin, suggestions | {prefix + key: prefix + key for key in own})
    queue_type = type_info(QueueSettings)
    assert isinstance(queue_type, StructType)
    types = {field.encode_name: field.type for field in queue_type.fields if field.name not in _NOT_KEYS} | options
    validated = {}
    for key, value in data.items():
        if key in types:
            validated[key] = validator.validate(value, types[key], prefix + key)
        elif key not in plugins:
            raise validator.unknown_key_error(prefix + key)
    for kind in _PLUGIN_KINDS:
        names = plugin_names(kind)
        if kind in validated and validated[kind] not in names:
            likely = get_close_matches(validated[kind].lower(), names, n=1)
            hint = f"did you mean {likely[0]}?" if likely else f"choose from {', '.join(names)}"
            raise InvalidConfig(f'{origin}: {prefix}{kind}: there is no {kind} "{validated[kind]}"', hint)
    return validated


def make_queue(data: Mapping[str, Any], origin: str, defaults: Mapping[str, Any] | None = None) -> QueueSettings:
    """Return a queue's settings.

    Args:
        data: Its own keys, in the shape of a queue file, with `name`.
        origin: What error messages call it, such as its file's path.
        defaults: The `defaults` of agent.conf, as `load_agent_file` returns them.

    Raises:
        InvalidConfig: A key is unknown, has a wrong value, or conflicts with another.
    """
    own = validate_queue_keys(data, origin)
    chooses_gpus = any(key in own for key in _GPU_KEYS)
    defaults = {key: value for key, value in (defaults or {}).items() if not (chooses_gpus and key in _GPU_KEYS)}
    merged = reduce(merge, (defaults, _source_defaults(merge(defaults, own), origin), own))
    sections = {}
    for kind in _PLUGIN_KINDS:
        for name in plugin_names(kind):
            section = merged.pop(name, None)
            if name == merged.get(kind) or section is not None:
                sections[name] = section or {}
    queue = convert({**merged, "sections": sections}, QueueSettings, origin)
    for kind, name in zip(_PLUGIN_KINDS, (queue.source, queue.backend), strict=True):
        if plugin := _working_plugin(kind, name):
            convert(sections.get(name, {}), plugin.Options, origin, name)
    _check_values(queue, origin)
    return queue


def _working_plugin(kind: str, name: str) -> Any:
    """Return a plugin's class, or None. A broken one disables its own queues, not the whole configuration."""
    try:
        return load_plugin(kind, name)
    except InvalidConfig:
        return None


def _source_defaults(keys: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return the keys that follow from the configuration of the queue's source, such as clearml.conf."""
    name = keys.get("source", "local")
    source = _working_plugin("source", name)
    if source is None:
        return {}
    options = convert(keys.get(name, {}), source.Options, origin, name)
    return validate_queue_keys(source.queue_defaults(options, keys.get("backend")), origin)


def _check_values(queue: QueueSettings, origin: str) -> None:
    def refuse(key: str, problem: str, hint: str) -> InvalidConfig:
        return InvalidConfig(f"{origin}: {key}: {problem}", hint)

    if not queue.name or not queue.name.isprintable():
        raise refuse("name", "a queue's name must be printable text", 'write name = "train"')
    if not re.fullmatch(r"[\w.:,@-]{1,100}", queue.cpu_worker) or re.match(r"gpu\d", queue.cpu_worker):
        raise refuse("cpu_worker", "this cannot be a CPU worker's name", 'use letters and digits, as in "services"')
    if queue.gpu_groups and (queue.gpus_per_task or queue.gpu_pool):
        raise refuse("gpu_groups", "gpus_per_task or gpu_pool is set too", "keep one way of choosing GPUs")
    if queue.max_gpus_per_task and not (queue.gpu_pool and queue.max_gpus_per_task >= queue.gpus_per_task):
        problem = "it needs gpu_pool, and must be gpus_per_task or more"
        raise refuse("max_gpus_per_task", problem, "correct or remove it")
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
