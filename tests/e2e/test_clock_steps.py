"""The wall clock is set, as by NTP after a boot, while the daemon runs."""

from tests.rigs.wall_clock import WallClock
from tests.support.waiting import wait_for


def test_dead_processes_are_replaced_after_the_clock_steps_back(agent):
    clock = WallClock(agent)
    agent("daemon", "--detached")
    clock.step(-7200)
    for _ in range(2):  # the first may be noticed by a check that was already scheduled
        old = wait_for(lambda: agent.processes("task-agent: dispatcher"), "a dispatcher")[0]
        old.kill()
        wait_for(lambda old=old: set(agent.processes("task-agent: dispatcher")) - {old}, "another dispatcher")
    assert agent.wait(agent.submit("--", "true"))["state"] == "completed"
