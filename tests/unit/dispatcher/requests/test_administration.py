"""What a reload reports."""

import pytest

from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec


@pytest.mark.parametrize("restarts", [False, True])
def test_a_removed_queue_is_named_with_its_stranded_tasks_and_a_queue_without_gpus_says_so(rig, restarts):
    rig.configure(gpus=["0"])
    for _ in range(3):
        (rig if rig.dispatcher else rig.start()).submit()
    rig.configure(gpus=["0"], urgent="priority = 10")
    if restarts:
        rig.stop()
    [notice] = rig.start().status().notices if restarts else rig.call(m.Reload())
    assert ('"default" has been removed' in notice, "strands task 2, 3" in notice) == (True, True)
    assert "no GPU" in rig.call(m.Submit("plain", spec())).notices[0]
    assert rig.call(m.Submit("on purpose", spec(gpus=0))).notices == ()


def test_a_reload_names_a_task_that_no_longer_fits_and_an_empty_queue_that_is_gone(rig):
    rig.configure(gpus=["0", "1"], default="gpu_groups = auto", idle="")
    rig.start().call(m.Drain(True))
    rig.submit(gpus=2)
    rig.configure(gpus=["0", "1"], default='gpu_groups = ["0"]')
    removed, stranded = rig.call(m.Reload())
    assert (removed, stranded[:18]) == ('the queue "idle" has been removed', "task 1 is stranded")
