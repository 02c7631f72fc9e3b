"""The configuration folder: agent.conf and queues.d/*.conf."""

from pathlib import Path
from typing import Any

from msgspec.inspect import type_info

from task_agent.config.checking import Checker, convert, key_paths
from task_agent.config.hocon import read_hocon
from task_agent.config.queues import check_queue_keys, make_queue, queue_keys
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import AgentSettings, QueueSettings, Settings
from task_agent.plugins import plugin_names


def load_agent_file(folder: Path) -> tuple[AgentSettings, dict[str, Any]]:
    """Its own settings, and its defaults for queues."""
    file = folder / "agent.conf"
    origin = str(file)
    data = read_hocon(file) if file.exists() else {}
    defaults = data.pop("defaults", {})
    if not isinstance(defaults, dict) or "name" in defaults:
        hint = "write defaults { stop_grace = 60s }"
        raise InvalidConfig(f"{origin}: defaults: expected a section of queue keys other than name", hint)
    kind = type_info(AgentSettings)
    places = {key: f"defaults.{key}, or {key} in a queue file" for key in queue_keys()}
    checker = Checker(origin, places | {key: key for key in ("defaults", *key_paths(kind))})
    agent = convert(checker.check(data, kind), AgentSettings, origin)
    return agent, check_queue_keys(defaults, origin, "defaults.")


def load_settings(folder: Path) -> Settings:
    plugin_names.cache_clear()  # one may have been installed since
    agent, defaults = load_agent_file(folder)
    queues: dict[str, QueueSettings] = {}
    files: dict[str, Path] = {}
    for file in queue_files(folder):
        queue = make_queue({"name": file.stem, **read_hocon(file)}, str(file), defaults)
        if files.setdefault(queue.name, file) != file:
            problem = f'{file}: name: {files[queue.name].name} already defines the queue "{queue.name}"'
            raise InvalidConfig(problem, "give one of them another name")
        queues[queue.name] = queue
    if not queues:
        chosen = {} if {"gpu_groups", "gpus_per_task", "gpu_pool"} & defaults.keys() else {"gpu_groups": "auto"}
        queues["default"] = make_queue({"name": "default", **chosen}, str(folder / "agent.conf"), defaults)
    return Settings(agent=agent, queues=queues)


def queue_files(folder: Path) -> list[Path]:
    """Editors' and dpkg's leftovers either are hidden or do not end in .conf."""
    try:
        files = list((folder / "queues.d").iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InvalidConfig(f"{error.filename}: {error.strerror}", "check who may read it") from error
    return sorted(file for file in files if file.suffix == ".conf" and not file.name.startswith((".", "#")))
