"""Positions in a task's log, and the chunks in which it is read."""

from enum import IntEnum

from msgspec import Struct


class Part(IntEnum):
    """One of the three files of an attempt's log, which are written in this order.

    Attributes:
        SETUP: The agent's messages, and the output of setup tools.
        TASK: The command's stdout and stderr.
        CLOSING: The agent's messages about the end, and the output of `hooks.after`.
    """

    SETUP = 0
    TASK = 1
    CLOSING = 2


class Cursor(Struct, frozen=True):
    """A position in a task's log: an attempt's number, a part of its log, and a byte offset in that."""

    attempt: int = 1
    part: Part = Part.SETUP
    offset: int = 0


class Chunk(Struct, frozen=True):
    """The result of one read of a log.

    Attributes:
        data: Bytes from the part that `next` is in, with secrets masked.
        next: Where to go on reading.
        done: The log is complete, and nothing follows.
        activity: While the task is not running yet: its phase, or why it waits.
    """

    data: bytes
    next: Cursor
    done: bool = False
    activity: str = ""
