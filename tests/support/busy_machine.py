"""A made-up moment on a machine with GPUs. `python -m tests.support.busy_machine >docs/top.svg` draws it."""

import io
import math

from rich.console import Console

from task_agent import __version__
from task_agent.cli.dashboard import Frame, render
from task_agent.model.attempt import State
from task_agent.model.settings import GIB
from task_agent.model.views import DaemonStatus, GpuView, ProcessView, QueueView, TaskView, WorkerView
from task_agent.node.gpus import GpuReading

NOW = 1_000_000.0
SVG = """<svg xmlns="http://www.w3.org/2000/svg" xml:space="preserve" viewBox="0 0 {width} {height}">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>"""


def task(id, name, age_s, worker=None, queue="default", waiting="", state=None):
    state = state or (State.RUNNING if worker else State.QUEUED)
    started_at = NOW - age_s if state is State.RUNNING else None
    return TaskView(
        str(id), name, queue, state, None, "", None, worker, (), None, 1, NOW - age_s, started_at, None, waiting
    )


def busy_machine():
    running = [
        task(41, "finetune.py --lr 3e-4", 15_127, "gpu0,1", "large"),
        task(44, "train.py --seed 1", 1_312, "gpu2"),
        task(45, "train.py --seed 2", 754, "gpu3"),
        task(46, "train.py --seed 3", 2, "gpu4", state=State.PREPARING),
    ]
    waiting = [
        task(47, "finetune.py --lr 1e-4", 410, queue="large", waiting="its GPUs are in use by task 41"),
        task(48, "evaluate.py", 395, waiting="waiting for task 44"),
    ]
    holders = ["41", "41", "44", "45", "46", None]
    gpus, readings, history = [], {}, {}
    for id, (holder, use, memory) in enumerate(
        zip(holders, (98, 97, 81, 76, 0, 35), (71, 70, 23, 23, 0, 12), strict=True)
    ):
        problem = "" if holder else "someone else is using it: process 9120 holds 12.0 GiB"
        gpus.append(GpuView(str(id), f"GPU-{id}", "NVIDIA H100 PCIe", (holder,) if holder else (), problem))
        readings[str(id)] = GpuReading(str(id), "", use, memory * GIB, 80 * GIB, 60, ())
        earlier = [int((use or 80 * (n < 55)) * (0.8 + 0.2 * math.sin(n * (id + 1)))) for n in range(59)]
        history[str(id)] = [*earlier, use]
    busy = {each.worker: (each.id,) for each in running}
    names = [*(f"gpu{id}" for id in range(6)), "gpu0,1", "cpu"]
    workers = tuple(WorkerView(name, 100, (), busy.get(name, ()), ()) for name in names)
    queues = (
        QueueView("default", "local", "venv", 0, 1, 1, 3, ""),
        QueueView("large", "local", "docker", 0, 1, 1, 1, ""),
        QueueView("team", "clearml", "docker", 0, 1, 3, 0, ""),
    )
    status = DaemonStatus(__version__, ProcessView(1), ProcessView(2), False, (), workers, queues, tuple(gpus), (), 0)
    return Frame(NOW, status, running, waiting, readings, history)


def draw(frame, width=80, height=24):
    console = Console(file=io.StringIO(), width=width, height=height, record=True)
    console.print(render(frame, width, height))
    return console


if __name__ == "__main__":
    print(draw(busy_machine()).export_svg(title="task-agent top", code_format=SVG, unique_id="top"))
