"""Printing tables, JSON and agent messages. Text from tasks is escaped here, so that it cannot control a terminal."""

import sys
from collections.abc import Iterable, Sequence

import click
from msgspec import json

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_COLOURS = {"completed": "green", "failed": "red", "stopped": "yellow", "running": "cyan", "preparing": "cyan"}


def printable(text: object) -> str:
    """Return the value as text, with control characters escaped. None gives an empty string."""
    text = "" if text is None else str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Print an agent message to stderr."""
    click.echo(f"task-agent: {printable(text)}", err=True)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(json.format(json.encode(value)) + b"\n")


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in (*([header] if header else []), *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [_coloured(cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    if header:
        lines[0] = click.style(lines[0], bold=True)
    click.echo("\n".join(lines))


def _coloured(cell: str) -> str:
    return click.style(cell, fg=_COLOURS[cell]) if cell in _COLOURS else cell
