"""Positions in a task's log, and pieces of it."""

from enum import IntEnum

from msgspec import Struct


class Part(IntEnum):
    """An attempt's log is three files, written one after the other."""

    SETUP = 0  # the agent's words, and its tools' output
    TASK = 1
    CLOSING = 2  # the agent's words again


class Cursor(Struct, frozen=True):
    attempt: int = 1
    part: Part = Part.SETUP
    offset: int = 0


class Chunk(Struct, frozen=True):
    """Bytes of the part that `next` is in, with secrets masked."""

    data: bytes
    next: Cursor
    done: bool = False  # nothing will follow
    activity: str = ""  # while the task is not running yet: its phase, or why it waits
