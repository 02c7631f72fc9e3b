"""Nested plain data, addressed by dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from task_agent.model.secrets import HIDDEN, hide

Tree = dict[str, Any]


def get(tree: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """As in clearml.conf, null and the empty string mean that a key is not set."""
    value: Any = tree
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return default if value is None or value == "" else value


def put(tree: Tree, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[last] = value


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def masked(tree: Mapping[str, Any]) -> Tree:
    """Fit to show. What a `files` section holds is secret too, whatever it looks like."""

    def without_contents(section: Mapping[str, Any]) -> Tree:
        return {
            name: HIDDEN if name == "contents" else without_contents(value) if isinstance(value, Mapping) else value
            for name, value in section.items()
        }

    return without_contents(hide(tree))
