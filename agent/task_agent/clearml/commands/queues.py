"""Turning the values of clearml-agent's flags into queue settings."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from task_agent.clearml.commands.flags import chosen_engine
from task_agent.clearml.config.command_line import CommandLine, Flags
from task_agent.config.loading import load_agent_file
from task_agent.config.queues import make_queue
from task_agent.config.tree import merge
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import QueueSettings
from task_agent.node.paths import Paths


def read_command_line(flags: Mapping[str, Any], paths: Paths) -> CommandLine:
    engine = chosen_engine(flags.get("docker"), flags.get("podman"))
    return CommandLine(Flags(**flags), engine, partial(_machine_gpus, paths))


def make_queues(line: CommandLine, own: Mapping[str, Mapping[str, Any]], paths: Paths) -> tuple[QueueSettings, ...]:
    """Return a queue for each entry of `own`, whose keys override those that the command line's queues share."""
    shared = line.shared_keys()
    _, defaults = load_agent_file(paths.config)
    origin = f"{line.conf.origin}, with the command line"
    queues = (make_queue({**merge(shared, keys), "name": name}, origin, defaults) for name, keys in own.items())
    # The service runs as another user, to whom this one's home, PATH and ssh agent would be of no use.
    return tuple(replace(queue, inherited=None if paths.packaged else line.inherited()) for queue in queues)


def single_task_queue(name: str, flags: Mapping[str, Any], paths: Paths, **clearml: Any) -> QueueSettings:
    """Return the queue for a command that works on one task. `clearml` holds further keys of that section."""
    line = read_command_line(flags, paths)
    keys = merge(line.queue_keys(cpu_worker=f"cpu:{name}")["default"], {"retries": 0, "on_interrupt": "fail"})
    return make_queues(line, {name: {**keys, "clearml": {"uptime": [], "downtime": [], **clearml}}}, paths)[0]


def _machine_gpus(paths: Paths) -> list[str]:
    from task_agent.dispatcher.scheduling.gpus import gpu_inventory

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it is still set only if --gpus all overrules it
    machine = gpu_inventory(load_agent_file(paths.config)[0].gpus)
    if machine.expects_gpus:
        raise InvalidConfig(f"the GPUs cannot be listed: {machine.no_gpus}", "or give --gpus 0,1 or --cpu-only")
    return [gpu.id for gpu in machine.offered]
