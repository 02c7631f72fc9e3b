"""Loading backends and sources by name, from the entry points of installed packages."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stevedore import DriverManager
from stevedore.exception import NoMatches

from task_agent.model.conventions import Conventions
from task_agent.model.errors import InvalidConfig


class _UncachedDriverManager(DriverManager[Any]):
    def list_entry_points(self) -> list[EntryPoint]:
        """Read the entry points afresh. stevedore's caches would hide a plugin installed after the daemon started."""
        return list(entry_points(group=self.namespace))


@cache
def plugin_names(kind: str) -> list[str]:
    """Return the names of the installed plugins of a kind, "backend" or "source", without importing them."""
    return sorted(entry_points(group=f"task_agent.{kind}s").names)


@cache
def load_plugin(kind: str, name: str) -> Any:
    """Return the class that is registered under `name`. Raise InvalidConfig if there is none, or it fails to load."""

    def on_failure(manager: object, entry_point: object, error: BaseException) -> None:
        hint = "restart the daemon if it is newly installed, or else reinstall its package"
        raise InvalidConfig(f'{kind} "{name}" cannot be loaded: {error!r}', hint) from error

    try:
        return _UncachedDriverManager(f"task_agent.{kind}s", name, on_load_failure_callback=on_failure).driver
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
