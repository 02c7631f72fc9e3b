"""Nested plain data, addressed by dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any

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
