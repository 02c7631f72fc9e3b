"""Parse and check an environment.yml, or an exported conda environment."""

from typing import Any, Literal

import msgspec
import yaml

from task_agent.envs.requirements.pip_format import UNDECODABLE
from task_agent.envs.requirements.validation import check_spelling
from task_agent.model.errors import InvalidSpec


class EnvironmentFile(msgspec.Struct):
    channels: list[str] = []
    dependencies: list[str | dict[str, list[str] | Literal[""]]] = []
    variables: dict[str, str] = {}


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so that 3.10 stays 3.10. Refuses a repeated key, whose first value would be lost."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        repeated = [key for key in mapping if keys.count(key) > 1]
        if repeated:
            raise yaml.YAMLError(f"it has the key {repeated[0]!r} twice")
        return mapping


def load_yaml(text: str, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InvalidSpec(f"{name} is not valid YAML: {error}") from error


def to_environment(data: Any) -> EnvironmentFile:
    """Convert loaded data. Raise ValueError for whatever conda would silently ignore or alter."""
    if isinstance(data, dict):
        check_spelling(data, EnvironmentFile.__struct_fields__)
        if "pip" in data:
            raise ValueError("its 'pip:' would be ignored; write it as the item '- pip:' of 'dependencies'")
        data = {key: value for key, value in data.items() if value}  # YAML gives "" for a key with nothing under it
    try:
        file = msgspec.convert(data or {}, EnvironmentFile)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    sections = [key for item in file.dependencies if isinstance(item, dict) for key in item if key != "pip"]
    if sections:
        raise ValueError(f"its dependencies have the section '{sections[0]}:', and only 'pip:' is known")
    if UNDECODABLE in repr(file):
        raise ValueError("it is not UTF-8; save it in that encoding")
    return file
