"""Reading and writing HOCON. It can include files and read variables, so never parse text from a task with it."""

import json
import re
import threading
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from task_agent.model.errors import InvalidConfig

_STRING_OR_COMMENT = r'"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*"|(?:#|(?<!:)//).*'
_GAP = r"[^\S\n]*"
_BEFORE_VALUE = rf'(?:^|[{{,[]){_GAP}(?:[\w.-]+{_GAP}[=:]{_GAP})?|(?<="){_GAP}[=:]{_GAP}'
_AFTER_VALUE = rf"(?={_GAP}(?:[],}}#]|//|\$\{{|$))"
# Outside strings and comments, pyhocon fails on a no-break space, as pasted from a web page. It also drops the zeros of
# 007, and takes single or curly quotes for part of the value.
_MISREAD = re.compile(
    rf"(?P<kept>{_STRING_OR_COMMENT})|(?P<lead>{_BEFORE_VALUE})"
    rf"(?P<value>0\d+|'[^'\n]*'|\u2018[^\u2019\n]*\u2019|\u201c[^\u201d\n]*\u201d){_AFTER_VALUE}|\xa0",
    re.MULTILINE,
)
_parser_lock = threading.Lock()  # pyhocon keeps its grammar's state in pyparsing's globals


def read_hocon(path: Path) -> dict[str, Any]:
    """Return a file's content as `parse_hocon` does. Raises InvalidConfig."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidConfig(f"{path}: {error.strerror}", "check the path, and who may read it") from error
    except UnicodeDecodeError as error:
        raise InvalidConfig(f"{path}: this is not UTF-8 text", "save the file as UTF-8") from error
    return parse_hocon(text, str(path), path.parent)


def parse_hocon(text: str, origin: str, include_from: Path | None = None) -> dict[str, Any]:
    """Return the text as plain dicts, lists and scalars. An unquoted duration, even `512m`, becomes a timedelta.

    Args:
        text: HOCON text.
        origin: What error messages call it, such as its file's path.
        include_from: The folder against which `include` resolves relative paths.

    Raises:
        InvalidConfig: The text cannot be parsed.
    """
    import pyparsing
    from pyhocon import ConfigFactory

    text = _MISREAD.sub(_fix_misread, text)
    with _parser_lock:
        whitespace = pyparsing.ParserElement.DEFAULT_WHITE_CHARS
        try:
            tree = ConfigFactory.parse_string(text, basedir=include_from and str(include_from))
        except pyparsing.ParseBaseException as error:
            hint = 'give each key a value, close each { [ and ", and quote values that hold $ { } [ ] , # or \\'
            raise InvalidConfig(f"{origin}: line {error.lineno}, column {error.column}: bad syntax", hint) from error
        except Exception as error:  # pyhocon lets many kinds of error out, TypeError among them
            raise InvalidConfig(f"{origin}: {error}", "check its includes and ${substitutions}") from error
        finally:
            pyparsing.ParserElement.set_default_whitespace_chars(whitespace)
    if tree and not isinstance(tree, Mapping):
        raise InvalidConfig(f"{origin}: this is a list, not settings", "write lines of the form key = value")
    return dict(_to_plain_data(tree or {}))


def _fix_misread(match: re.Match[str]) -> str:
    """Return what to write in place of a match of _MISREAD, so that pyhocon reads what the author meant."""
    value = match["value"]
    if not value:
        return match["kept"] or " "
    unquoted = value if value.isdigit() else value[1:-1]
    return match["lead"].replace("\xa0", " ") + json.dumps(unquoted, ensure_ascii=False)


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key.strip('"'): _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, str):
        return str(value)
    if value is None or isinstance(value, int | float | timedelta):
        return value
    if type(value).__name__ == "relativedelta":  # what pyhocon makes of a duration when dateutil is installed
        return datetime(2001, 1, 1) + value - datetime(2001, 1, 1)
    return None  # pyhocon's own NoneValue


def format_hocon(data: Mapping[str, Any], indent: str = "") -> str:
    """Return HOCON text that reads back as this data."""
    lines = []
    for name, value in data.items():
        key = name if re.fullmatch(r"[A-Za-z_][\w-]*", name) else json.dumps(name, ensure_ascii=False)
        if isinstance(value, Mapping) and value:
            lines.append(f"{indent}{key} {{\n{format_hocon(value, indent + '    ')}{indent}}}\n")
        else:  # pyhocon does not read \u escapes
            lines.append(f"{indent}{key} = {json.dumps(value, ensure_ascii=False, default=str)}\n")
    return "".join(lines)
