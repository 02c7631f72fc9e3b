"""Backends and sources, loaded by name through stevedore."""

from functools import cache
from typing import Any

from task_agent.model.errors import InvalidConfig


@cache
def plugin_names(kind: str) -> list[str]:
    """The installed names of a kind, "backend" or "source". Nothing is imported."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group=f"task_agent.{kind}s").names)


@cache
def load_plugin(kind: str, name: str) -> Any:
    """The class that is registered under `name`."""
    from stevedore import DriverManager
    from stevedore.exception import NoMatches

    def broken(manager: object, entry_point: object, error: BaseException) -> None:
        raise InvalidConfig(f'{kind} "{name}" cannot be loaded: {error!r}', "reinstall its package") from error

    try:
        manager: Any = DriverManager(f"task_agent.{kind}s", name, on_load_failure_callback=broken)
    except NoMatches:
        raise InvalidConfig(f'there is no {kind} "{name}"', f"choose from {', '.join(plugin_names(kind))}") from None
    return manager.driver
