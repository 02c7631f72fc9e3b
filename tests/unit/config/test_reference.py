"""The manual's tables of keys, held against the settings types."""

import re
from pathlib import Path

from msgspec import inspect, json

from task_agent.config.hocon import parse_hocon
from task_agent.config.validation import Validator
from task_agent.model.settings import AgentSettings, QueueSettings
from task_agent.plugins import load_plugin, plugin_names

DOCS = "\n".join(page.read_text() for page in (Path(__file__).parents[3] / "docs").glob("*.md"))
NOT_KEYS = {"inherited", "sections"}


def fields(kind, prefix=""):
    """Each key with its field. A list of sections has the keys of its items."""
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield prefix + field.encode_name, field
            yield from fields(field.type, f"{prefix}{field.encode_name}.")
    elif isinstance(kind, inspect.CollectionType):
        yield from fields(kind.item_type, prefix)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from fields(member, prefix)


def all_fields():
    sections = [("", AgentSettings), ("", QueueSettings)]
    for kind in ("source", "backend"):
        sections += [(f"{name}.", load_plugin(kind, name).Options) for name in plugin_names(kind)]
    found = {key: field for prefix, kind in sections for key, field in fields(inspect.type_info(kind), prefix)}
    return {key: field for key, field in found.items() if key not in NOT_KEYS}


def documented():
    """Each key in a table whose first column is "Key", with what the table gives as its default."""
    keys = {}
    for second, rows in re.findall(r"^\| Key \| (\w+) .*\n.*\n((?:\|.*\n)+)", DOCS, re.MULTILINE):
        for names, default in re.findall(r"^\|([^|]*)\|([^|]*)", rows, re.MULTILINE):
            names, defaults = re.findall("`(.+?)`", names), default.strip().split(", ") * (second == "Default")
            keys.update(zip(names, defaults if len(defaults) == len(names) else [""] * len(names), strict=True))
    del keys["defaults"]
    return keys


KEYS, DOCUMENTED = all_fields(), documented()


def test_the_docs_name_every_key():
    leaves = {key for key in KEYS if not any(other.startswith(f"{key}.") for other in KEYS)}
    named = set(re.findall(r"`([\w.]+)[` ]", DOCS))
    # The keys that the backends for containers share are listed once, for docker.
    assert {key for key in leaves - named if re.sub(r"^(podman|kubernetes)\.", "docker.", key) not in named} == set()


def test_every_key_in_a_table_exists():
    assert DOCUMENTED.keys() - KEYS.keys() == set()


def test_a_default_that_is_given_as_a_value_is_the_real_one():
    # A default of None leaves the choice to something else, such as the cluster.
    keys = [
        key for key in KEYS if re.fullmatch(r"`[^`]+`|\d+", DOCUMENTED.get(key, "")) and KEYS[key].default is not None
    ]
    written = parse_hocon("".join(f"key{n} = {DOCUMENTED[key].strip('`')}\n" for n, key in enumerate(keys)), "docs")
    assert len(keys) > 30
    for key, value in zip(keys, written.values(), strict=True):
        field = KEYS[key]
        real = field.default if field.default_factory is inspect.NODEFAULT else field.default_factory()
        assert (key, Validator(key, {}).validate(value, field.type)) == (key, json.decode(json.encode(real)))
