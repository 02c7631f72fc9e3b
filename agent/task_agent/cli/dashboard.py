"""Rendering one frame of `top`: GPUs, workers and tasks, fitted to the terminal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from task_agent.model.attempt import State
from task_agent.model.settings import GIB
from task_agent.model.views import DaemonStatus, GpuView, TaskView, WorkerView
from task_agent.node.gpus import GpuReading

_BARS = "▁▂▃▄▅▆▇"  # a full block would run into the row above
_WORKER_WIDTH = 20


class Frame(NamedTuple):
    now: float
    status: DaemonStatus
    running: Sequence[TaskView]
    waiting: Sequence[TaskView]  # only the oldest, as many as could fit
    readings: Mapping[str, GpuReading]
    history: Mapping[str, Sequence[int]]  # each GPU's use in percent, oldest first


def render(frame: Frame, width: int, height: int) -> RenderableType:
    status = frame.status
    queued = sum(queue.queued for queue in status.queues)
    problems = [*status.problems, *(f"{queue.name}: {queue.problem}" for queue in status.queues if queue.problem)]
    per_row = max(1, width // _WORKER_WIDTH)
    workers = [status.workers[at : at + per_row] for at in range(0, len(status.workers), per_row)]
    # For a server's queue, only the number of waiting tasks is known.
    remote = [queue for queue in status.queues if queue.queued and queue.source != "local"]
    waiting = [
        *(["", f"{queue.queued} on {queue.source}", queue.name, "", ""] for queue in remote),
        *(_waiting_row(task, frame.now) for task in frame.waiting),
    ]
    all_waiting = queued - sum(queue.queued - 1 for queue in remote)

    headings = 1 + sum(map(bool, (status.gpus, workers, frame.running, waiting)))
    wanted = [len(problems), len(status.gpus), len(workers), len(frame.running), len(waiting)]
    problem_rows, gpu_rows, worker_rows, running_rows, waiting_rows = _divide_rows(height - headings, wanted)

    parts: list[RenderableType] = [_title(status, len(frame.running), queued)]
    parts += [_text(problem, "yellow") for problem in problems[:problem_rows]]
    if status.gpus:
        history = max(7, min(60, width // 2 - 28))
        columns = [("GPU", 4), ("NAME", 14), ("USE", 4), ("HISTORY", history), ("MEMORY GiB", 17), ("LEASED TO", None)]
        rows = [_gpu_row(gpu, frame, history) for gpu in status.gpus[:gpu_rows]]
        parts.append(_table(columns, rows, len(status.gpus)))
    if workers:
        shown = workers[:worker_rows]
        parts.append(_heading("WORKERS", len(status.workers) - sum(map(len, shown)), width))
        for line in shown:
            parts.append(Text(" ", no_wrap=True, overflow="crop").join(map(_worker, line)))
    last = max(6, width // 2 - 13)
    if frame.running:
        columns = [("RUNNING", 8), ("NAME", None), ("QUEUE", 10), ("TIME", 8), ("WORKER", last)]
        parts.append(_table(columns, [_running_row(t, frame.now) for t in frame.running[:running_rows]], wanted[3]))
    if waiting:
        columns = [("WAITING", 8), ("NAME", None), ("QUEUE", 10), ("TIME", 8), ("WHY", last)]
        parts.append(_table(columns, waiting[:waiting_rows], all_waiting))
    return Group(*parts)


def _divide_rows(rows: int, wanted: Sequence[int]) -> list[int]:
    """Divide the rows among the sections in turn, so that no long list crowds out another."""
    given = [0] * len(wanted)
    turns = [part for turn in range(max(rows, 0)) for part, count in enumerate(wanted) if turn < count]
    for part in turns[: max(rows, 0)]:
        given[part] += 1
    return given


def _text(text: str, style: str = "") -> Text:
    """Return one line of text. Names come from tasks, so control characters are blanked."""
    shown = "".join(character if character.isprintable() else " " for character in text)
    return Text(shown, style, no_wrap=True, overflow="ellipsis")


def _title(status: DaemonStatus, running: int, queued: int) -> Text:
    title = _text(f"task-agent {status.version}", "bold")
    title.append(f"   {running} running, {queued} waiting", "not bold")
    if status.unreported:
        title.append(f", {status.unreported} unreported", "not bold yellow")
    if status.draining:
        title.append("   DRAINING", "yellow")
    return title


def _heading(name: str, left_out: int, width: int) -> Text:
    return _text((f"{name} (+{left_out} more)" if left_out > 0 else name).ljust(width), "reverse")


def _table(columns: Sequence[tuple[str, int | None]], rows: Sequence[Sequence[str | Text]], total: int) -> Table:
    """Return a table. The column whose width is None takes the remaining space, and says how many rows are hidden."""
    more = f" (+{total - len(rows)} more)" if total > len(rows) else ""
    table = Table(
        *(
            Column(name if width else name + more, width=width, ratio=None if width else 1, no_wrap=True)
            for name, width in columns
        ),
        box=None,
        padding=(0, 1, 0, 0),
        pad_edge=False,
        expand=True,
        header_style="reverse",
    )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return table


def _gpu_row(gpu: GpuView, frame: Frame, history_width: int) -> list[str | Text]:
    use, memory = "", Text()
    if reading := frame.readings.get(gpu.id):
        if reading.utilization_percent is not None:
            use = f"{reading.utilization_percent:3}%"
        if reading.memory_used_bytes is not None and reading.memory_total_bytes:
            filled = round(8 * reading.memory_used_bytes / reading.memory_total_bytes)
            figures = f" {reading.memory_used_bytes / GIB:.0f}/{reading.memory_total_bytes / GIB:.0f}"
            memory = Text.assemble(("━" * filled, "cyan"), ("─" * (8 - filled), "dim"), figures)
    samples = list(frame.history.get(gpu.id, ()))[-history_width:]
    history = "".join(_BARS[min(percent * len(_BARS) // 100, len(_BARS) - 1)] for percent in samples)
    if gpu.tasks:
        lease = _text(f"task {_ids(gpu.tasks)}")
    else:
        lease = _text(gpu.problem, "yellow") if gpu.problem else _text("free", "dim")
    name = gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    return [gpu.id, name, use, _text(history.rjust(history_width), "green"), memory, lease]


def _worker(worker: WorkerView) -> Text:
    if worker.pid is None:
        state, style = "down", "red"
    else:
        state, style = (f"task {_ids(worker.tasks)}", "green") if worker.tasks else ("idle", "dim")
    cell = Text.assemble(_text(worker.name), " ", (state, style))
    cell.truncate(_WORKER_WIDTH - 1, overflow="ellipsis", pad=True)
    return cell


def _running_row(task: TaskView, now: float) -> list[str | Text]:
    elapsed = _format_elapsed(now - task.started_at) if task.started_at and task.state is State.RUNNING else "setup"
    where = f"{task.worker}: {task.waiting}" if task.waiting else task.worker or ""
    return [task.id[:8], task.name, task.queue, elapsed, where]


def _waiting_row(task: TaskView, now: float) -> list[str]:
    return [task.id[:8], task.name, task.queue, _format_elapsed(now - task.submitted_at), task.waiting]


def _ids(tasks: Sequence[str]) -> str:
    return ", ".join(task[:8] for task in tasks)


def _format_elapsed(seconds: float) -> str:
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours // 24}d {hours % 24}h" if hours >= 48 else f"{hours}:{minutes:02}:{seconds:02}"
