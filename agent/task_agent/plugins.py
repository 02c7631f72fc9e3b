"""Backends and sources, loaded by name through stevedore."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stevedore import DriverManager
from stevedore.exception import NoMatches

from task_agent.model.conventions import Conventions
from task_agent.model.errors import InvalidConfig


class _Drivers(DriverManager[Any]):
    def list_entry_points(self) -> list[EntryPoint]:
        """stevedore's caches would hide a plugin that was installed after the daemon started."""
        return list(entry_points(group=self.namespace))


@cache
def plugin_names(kind: str) -> list[str]:
    """The installed names of a kind, "backend" or "source". Nothing is imported."""
    return sorted(entry_points(group=f"task_agent.{kind}s").names)


@cache
def load_plugin(kind: str, name: str) -> Any:
    """The class that is registered under `name`."""

    def broken(manager: object, entry_point: object, error: BaseException) -> None:
        hint = "restart the daemon if it is newly installed, or else reinstall its package"
        raise InvalidConfig(f'{kind} "{name}" cannot be loaded: {error!r}', hint) from error

    try:
        return _Drivers(f"task_agent.{kind}s", name, on_load_failure_callback=broken).driver
    except NoMatches:
        raise InvalidConfig(f'there is no {kind} "{name}"', f"choose from {', '.join(plugin_names(kind))}") from None


@cache
def source_conventions() -> dict[str, Conventions]:
    """Return the conventions of each installed source that declares any, by the source's name."""
    found = {}
    for entry_point in entry_points(group="task_agent.sources"):
        with suppress(Exception):  # it declares none, or it is broken, which its own queues report
            found[entry_point.name] = import_module(entry_point.module).CONVENTIONS
    return found
