"""Where a queue's tasks may run."""

from task_agent.dispatcher.scheduling.placement import GpuInventory, place_all
from task_agent.dispatcher.scheduling.scheduler import schedule
from task_agent.model.attempt import Gpu
from task_agent.model.settings import QueueSettings


def test_a_gpu_is_one_gpu_by_index_and_by_uuid():
    gpus = tuple(Gpu(str(n), f"GPU-{n}abc-def") for n in range(5))
    queues = [
        QueueSettings(name="index", gpu_groups=("1, 0",)),
        QueueSettings(name="uuid", gpu_groups=("GPU-0abc-def,GPU-1abc", "7")),
        QueueSettings(name="split", gpus_per_task=2),
    ]
    placed = place_all(queues, GpuInventory(gpus, gpus))
    workers = {name: [group.worker for group in placement.groups] for name, placement in placed.items()}
    assert workers == {"index": ["gpu0,1"], "uuid": ["gpu0,1"], "split": ["gpu0,1", "gpu2,3"]}


def test_an_auto_queue_waits_for_a_late_driver_and_does_not_take_the_cpu():
    auto = QueueSettings(name="default", gpu_groups="auto")
    placement = place_all([auto], GpuInventory(no_gpus="no driver", expects_gpus=True))["default"]
    assert placement.problem == "waiting for the GPUs: no driver"
    assert schedule([placement.demand("task", None)], []) is None
    assert schedule([placement.demand("task", 0)], [])[1].worker == "cpu"
