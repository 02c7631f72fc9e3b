"""Validating plain data from a file against a settings type, with errors that name the key and the likely fix."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from task_agent.model.errors import InvalidConfig
from task_agent.model.units import parse_duration, parse_size

T = TypeVar("T")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def key_paths(kind: inspect.Type, prefix: str = "") -> Iterator[str]:
    """Yield every key of a settings type, as `section.key`."""
    for member in kind.types if isinstance(kind, inspect.UnionType) else (kind,):
        if isinstance(member, inspect.StructType):
            for field in member.fields:
                yield prefix + field.encode_name
                yield from key_paths(field.type, f"{prefix}{field.encode_name}.")


def convert(data: Mapping[str, Any], kind: type[T], origin: str, section: str = "") -> T:
    """Convert validated data to its type, which applies that type's own constraints. Raises InvalidConfig."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        key = (section + path.rstrip("`")).strip(".")
        raise InvalidConfig(f"{origin}: {key}: {problem}" if key else f"{origin}: {problem}") from error


class Validator:
    """Validates the data of one file.

    Args:
        origin: What error messages call the file.
        suggestions: For each key that is valid in any file, what to suggest to someone who seems to have meant it.
    """

    def __init__(self, origin: str, suggestions: Mapping[str, str]) -> None:
        self.origin = origin
        self.suggestions = suggestions

    def validate(self, value: Any, kind: inspect.Type, key: str = "") -> Any:
        """Return the value with durations in seconds and sizes in bytes. Keys may be missing. Raises InvalidConfig."""
        match kind:
            case inspect.Metadata(extra={"unit": unit}):
                return self._parse_quantity(value, unit, key)
            case inspect.Metadata():
                return self.validate(value, kind.type, key)
            case inspect.UnionType():
                return self._validate_union(value, kind, key)
            case inspect.StructType() if isinstance(value, Mapping):
                fields = {field.encode_name: field.type for field in kind.fields}
                for name in value:
                    if name not in fields:
                        raise self.unknown_key_error(_join(key, name))
                return {name: self.validate(item, fields[name], _join(key, name)) for name, item in value.items()}
            case inspect.DictType() if isinstance(value, Mapping):
                return {name: self.validate(item, kind.value_type, _join(key, name)) for name, item in value.items()}
            case inspect.CollectionType() if isinstance(value, list | tuple):
                return [self.validate(item, kind.item_type, key) for item in value]
            case inspect.LiteralType() if value in kind.values:
                return value
            case inspect.StrType() if isinstance(value, str):
                return value
            case inspect.StrType() if isinstance(value, int):  # unlike 3.10, these lose nothing on the way back
                return str(value).lower()
            case inspect.BoolType() if str(value).lower() in _SWITCHES:
                return _SWITCHES[str(value).lower()]
            case inspect.IntType() if str(value).removeprefix("-").isdecimal():
                return int(value)
            case inspect.FloatType() if type(value) in (int, float):
                return value
            case inspect.NoneType() if value is None:
                return value
            case inspect.AnyType() if isinstance(value, Mapping):
                return {name: self.validate(item, kind, _join(key, name)) for name, item in value.items()}
            case inspect.AnyType() if isinstance(value, list):
                return [self.validate(item, kind, key) for item in value]
            case inspect.AnyType() if not isinstance(value, timedelta):
                return value
        raise self._type_error(value, kind, key)

    def unknown_key_error(self, key: str) -> InvalidConfig:
        leaf = key.rpartition(".")[2]
        elsewhere = [path for path in self.suggestions if path.rpartition(".")[2] == leaf]
        likely = elsewhere or get_close_matches(key, self.suggestions, n=1)
        advice = " or ".join(self.suggestions[path] for path in likely[:3])
        hint = f"did you mean {advice}?" if advice else "remove it; docs/configuration.md lists the keys"
        return InvalidConfig(f"{self.origin}: {key}: unknown key", hint)

    def _validate_union(self, value: Any, kind: inspect.UnionType, key: str) -> Any:
        errors = []
        # Text comes last, as it would also take a number or a switch.
        for member in sorted(kind.types, key=lambda member: isinstance(member, inspect.StrType)):
            try:
                return self.validate(value, member, key)
            except InvalidConfig as error:
                if not isinstance(member, inspect.NoneType):
                    errors.append(error)
        for failure in errors:  # one about a part of the value says more than "expected this or that"
            if not failure.message.startswith(f"{self.origin}: {key}: expected"):
                raise failure
        raise errors[0] if len(errors) == 1 else self._type_error(value, kind, key)

    def _parse_quantity(self, value: Any, unit: str, key: str) -> float:
        if isinstance(value, timedelta):
            if unit != "size":
                return value.total_seconds()
            raise self._needs_quotes_error(value, key)
        # 30 may have meant days, 0 for ever, and 6M months. A float has been validated before.
        if unit == "retention" and not isinstance(value, float) and not str(value)[-1:].islower():
            hint = f"write it as in {key} = 30d, or leave it out to keep them"
            raise InvalidConfig(f"{self.origin}: {key}: this deletes files, so it needs a unit: s, m, h, d or w", hint)
        try:
            return parse_size(str(value)) if unit == "size" else parse_duration(str(value))
        except ValueError as error:
            raise InvalidConfig(f"{self.origin}: {key}: {error}", "write a number and a unit") from error

    def _type_error(self, value: Any, kind: inspect.Type, key: str) -> InvalidConfig:
        if isinstance(value, float | timedelta) and isinstance(kind, inspect.StrType | inspect.AnyType):
            return self._needs_quotes_error(value, key)
        wanted, example = _describe(kind)
        found = {dict: "a section", list: "a list", timedelta: "a duration", type(None): "null"}.get(type(value))
        if found is None:  # text is shown only where it cannot be a secret
            found = repr(value) if not isinstance(value, str) or isinstance(kind, inspect.LiteralType) else "text"
        return InvalidConfig(f"{self.origin}: {key}: expected {wanted}, found {found}", f"write {key} {example}")

    def _needs_quotes_error(self, value: float | timedelta, key: str) -> InvalidConfig:
        if isinstance(value, timedelta):
            read_as, example = "a duration", f"{value.total_seconds() / 60:g}m"
        else:
            read_as, example = f"the number {value}", "3.10" if value == 3.1 else str(value)
        problem = f"{self.origin}: {key}: without quotes, the value is read as {read_as}"
        return InvalidConfig(problem, f'put it in double quotes, as in {key} = "{example}"')


def _join(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def _describe(kind: inspect.Type) -> tuple[str, str]:
    """Return what messages call a type, and an example of how to write it."""
    match kind:
        case inspect.UnionType():
            members = [_describe(member) for member in kind.types if not isinstance(member, inspect.NoneType)]
            return " or ".join(wanted for wanted, _ in members), members[-1][1]
        case inspect.LiteralType():
            return " or ".join(map(str, kind.values)), f"= {kind.values[0]}"
        case inspect.CollectionType():
            return "a list", '= ["…", "…"]'
        case inspect.StructType() | inspect.DictType():
            return "a section", "{ key = value }"
        case inspect.BoolType():
            return "true or false", "= true"
        case inspect.IntType():
            return "a whole number", "= 1"
        case inspect.FloatType():
            return "a number", "= 1.5"
    return "text", '= "…"'
