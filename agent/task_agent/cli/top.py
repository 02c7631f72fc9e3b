"""The `top` command."""

import os
import select
import sys
import termios
import time
import tty
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from task_agent.client import Client
from task_agent.model.attempt import State
from task_agent.model.errors import Unreachable
from task_agent.node.gpus import read_gpus

HISTORY_SAMPLES = 60
TIMEOUT_S = 10.0


@click.command()
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=2, metavar="SECONDS", help="Between updates.")
@click.option("--once", is_flag=True, help="Print one frame and exit, as when the output is not a terminal.")
def top(interval: float, once: bool) -> None:
    """Watch GPUs, workers and tasks. q quits."""
    from rich.console import Console, RenderableType
    from rich.live import Live

    from task_agent.cli.dashboard import Frame, render

    client, console = Client(timeout_s=TIMEOUT_S), Console(markup=False, highlight=False)
    history: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=HISTORY_SAMPLES))

    def next_frame() -> RenderableType:
        status = client.status()
        running = client.tasks(states=(State.PREPARING, State.RUNNING))
        waiting = client.tasks(states=(State.QUEUED,), limit=console.height, oldest=True)
        readings = {reading.id: reading for reading in read_gpus()}
        for id, reading in readings.items():
            if reading.utilization_percent is not None:
                history[id].append(reading.utilization_percent)
        return render(Frame(time.time(), status, running, waiting, readings, history), *console.size)

    first = next_frame()
    if once or not (sys.stdout.isatty() and sys.stdin.isatty()):
        return console.print(first)
    with (
        _unbuffered_keys(),
        suppress(KeyboardInterrupt),
        Live(first, console=console, screen=True, auto_refresh=False) as live,
    ):
        while not _quit_key_pressed(interval):
            try:
                live.update(next_frame(), refresh=True)
            except Unreachable as error:  # a restart or an upgrade
                live.update(f"{error.message}; waiting for it", refresh=True)


@contextmanager
def _unbuffered_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _quit_key_pressed(wait_s: float) -> bool:
    pressed = select.select([sys.stdin], [], [], wait_s)[0]
    return bool(pressed) and os.read(sys.stdin.fileno(), 1) in (b"q", b"Q", b"\x04", b"")
