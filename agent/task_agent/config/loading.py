"""Loading the configuration folder: agent.conf and queues.d/*.conf."""

from pathlib import Path
from typing import Any

from msgspec.inspect import type_info

from task_agent.config.hocon import read_hocon
from task_agent.config.queues import make_queue, queue_keys, validate_queue_keys
from task_agent.config.validation import Validator, convert, key_paths
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import AgentSettings, QueueSettings, Settings
from task_agent.plugins import plugin_names


def load_agent_file(folder: Path) -> tuple[AgentSettings, dict[str, Any]]:
    """Return the settings in agent.conf, and its validated `defaults` for queues. Raises InvalidConfig."""
    file = folder / "agent.conf"
    origin = str(file)
    data = read_hocon(file) if file.exists() else {}
    defaults = data.pop("defaults", {})
    if not isinstance(defaults, dict) or "name" in defaults:
        hint = "write defaults { stop_grace = 60s }"
        raise InvalidConfig(f"{origin}: defaults: expected a section of queue keys other than name", hint)
    kind = type_info(AgentSettings)
    suggestions = {key: f"defaults.{key}, or {key} in a queue file" for key in queue_keys()}
    validator = Validator(origin, suggestions | {key: key for key in ("defaults", *key_paths(kind))})
    agent = convert(validator.validate(data, kind), AgentSettings, origin)
    return agent, validate_queue_keys(defaults, origin, "defaults.")


def load_settings(folder: Path) -> Settings:
    """Return all settings. Without any queue file there is one queue, `default`. Raises InvalidConfig."""
    plugin_names.cache_clear()  # one may have been installed since
    agent, defaults = load_agent_file(folder)
    queues: dict[str, QueueSettings] = {}
    files: dict[str, Path] = {}
    for file in queue_files(folder):
        queue = make_queue({"name": file.stem, **read_hocon(file)}, str(file), defaults)
        if queue.name in files:
            problem = f'{file}: name: {files[queue.name].name} already defines the queue "{queue.name}"'
            raise InvalidConfig(problem, "give one of them another name")
        queues[queue.name], files[queue.name] = queue, file
    if not queues:
        chosen = {} if {"gpu_groups", "gpus_per_task", "gpu_pool"} & defaults.keys() else {"gpu_groups": "auto"}
        queues["default"] = make_queue({"name": "default", **chosen}, str(folder / "agent.conf"), defaults)
    return Settings(agent=agent, queues=queues)


def queue_files(folder: Path) -> list[Path]:
    """Return the sorted queue files, without the leftovers of editors and dpkg."""
    try:
        files = list((folder / "queues.d").iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InvalidConfig(f"{error.filename}: {error.strerror}", "check who may read it") from error
    return sorted(file for file in files if file.suffix == ".conf" and not file.name.startswith((".", "#")))
