"""Which GPUs somebody else is using."""

from task_agent.dispatcher.scheduling.gpus import ForeignUse
from task_agent.model.attempt import Gpu
from task_agent.model.settings import GpuSettings
from task_agent.node.gpus import GpuProcess, GpuReading


def test_only_real_memory_held_by_others_blocks_a_gpu():
    def readings(*sizes):
        return [GpuReading(str(n), "", 0, 4 << 30, None, 0, (GpuProcess(7, size),)) for n, size in enumerate(sizes)]

    foreign, settings = ForeignUse(), GpuSettings(quiet_period_s=3600)
    foreign.observe(readings(1 << 20, 2 << 30, 2 << 30, None), [Gpu("2")], settings)
    assert list(foreign.problems()) == ["1", "3"]
    assert "process 7 holds 2.0 GiB" in foreign.problems()["1"]
    foreign.observe(readings(0, 0), [], settings)
    foreign.observe(readings(0, 0, 0, 0), [], GpuSettings(quiet_period_s=0))
    assert foreign.problems() == {"1": "someone else has just used it"}
