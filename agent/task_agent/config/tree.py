"""Nested configuration data, addressed by dotted keys."""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from task_agent.model.secrets import MASK, mask_secrets

Tree = dict[str, Any]


def get(tree: Mapping[str, Any] | None, key: str, default: Any = None) -> Any:
    """Return the value at a dotted key. Null and the empty string count as not set."""
    value: Any = tree
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return default if value is None or value == "" else value


def put(tree: Tree, key: str, value: Any) -> None:
    """Set the value at a dotted key, creating the sections above it."""
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[last] = value


def merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Tree:
    """Return `lower` overridden by `upper`. Sections are merged key by key, and any other value is replaced."""
    merged = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a section, with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _with_leaves(tree: Mapping[str, Any], change: Callable[[str, Any], Any]) -> Tree:
    return {
        name: _with_leaves(value, change) if isinstance(value, Mapping) and name != "contents" else change(name, value)
        for name, value in tree.items()
    }


def durations_as_text(tree: Mapping[str, Any]) -> Tree:
    """Return the tree with each duration as text that parses to the same duration."""
    return _with_leaves(tree, lambda _, value: f"{value.total_seconds()}s" if isinstance(value, timedelta) else value)


def masked(tree: Mapping[str, Any]) -> Tree:
    """Return the tree with its secrets masked. A file's `contents` always count as secret."""
    return _with_leaves(
        durations_as_text(mask_secrets(tree)), lambda name, value: MASK if name == "contents" else value
    )
