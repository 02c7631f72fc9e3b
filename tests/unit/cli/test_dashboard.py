import pytest
from msgspec.structs import replace

from task_agent.model.views import GpuView, WorkerView
from tests.support.busy_machine import busy_machine, draw, task


def lines(frame, *size):
    return draw(frame, *size).file.getvalue().splitlines()


def crowded():
    frame = busy_machine()
    status = replace(
        frame.status,
        problems=("a long problem " * 20,) * 3,
        gpus=tuple(GpuView(f"{n // 7}:{n % 7}", "", "NVIDIA A100 MIG 1g.10gb", ("a" * 32,), "") for n in range(56)),
        workers=tuple(WorkerView(f"gpu{n}", None, (), (), ()) for n in range(64)),
        queues=(replace(frame.status.queues[0], queued=100_000),),
    )
    running = [task(n, "数据" * 100, 1e7, "gpu0") for n in range(64)]
    return frame._replace(status=status, running=running, waiting=[task(n, "later", 1) for n in range(24)])


def test_a_gpu_shows_use_history_memory_and_who_holds_it():
    rows = {line.split()[0]: line for line in lines(busy_machine())}
    assert all(part in rows["0"] for part in ("98%", "▇", "71/80", "task 41"))
    assert "someone else" in rows["5"]
    assert "4:12:07" in rows["41"]
    assert "waiting for task 44" in rows["48"]


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (40, 10)])
def test_a_crowded_machine_fits(size):
    shown = lines(crowded(), *size)
    assert len(shown) == size[1]
    assert max(map(len, shown)) <= size[0]


def test_every_list_says_how_much_it_leaves_out():
    headings = [line for line in lines(crowded()) if "more)" in line]
    assert [line.split()[0] for line in headings] == ["GPU", "WORKERS", "RUNNING", "WAITING"]
    assert "(+99996 more)" in headings[-1]


def test_a_name_cannot_steer_the_terminal():
    shown = "\n".join(lines(busy_machine()._replace(running=[task(1, "[red]a\x1b[2J\nb", 1, "cpu")])))
    assert "[red]a [2J b" in shown
