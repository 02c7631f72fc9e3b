"""A worker falls silent or keeps dying, and the rest goes on."""

from task_agent.protocol import restarts


def test_a_silent_worker_is_named_given_nothing_and_replaced(rig):
    rig.configure(gpus=["0", "1"], default="gpu_groups = auto\nslots = 2")
    running = rig.start().submit()
    rig.workers["gpu0"].silent = True
    rig.pass_time(10, step_s=2)
    assert "worker gpu0 does not answer" in rig.status().problems[0]
    assert "does not answer" in rig.show(running).waiting
    tasks = [rig.submit() for _ in range(3)]
    assert [rig.show(task).worker for task in tasks] == ["gpu1", "gpu1", None]
    rig.pass_time(10, step_s=2)
    rig.end(running)
    assert (rig.killed, rig.status().problems, rig.show(running).attempts) == (["gpu0"], (), 1)


def test_a_pause_of_the_whole_machine_makes_no_worker_silent(rig):
    rig.start().workers["cpu"].silent = True
    rig.pass_time(3600)
    assert (rig.killed, rig.status().problems) == ([], ())


def test_deaths_in_a_row_are_a_problem_until_a_life_lasts(rig):
    rig.start()
    for _ in range(4):
        restarts.note_start(rig.paths, "worker cpu", rig.clock.uptime())
    assert "the worker cpu has died 3 times in a row" in rig.status().problems[0]
    rig.pass_time(10)
    assert rig.status().problems == ()
    pauses = []
    for _ in range(3):
        restarts.note_start(rig.paths, "metrics", 0)
        pauses.append(restarts.note_failure(rig.paths, "metrics", 1, "no port"))
    assert pauses == [0.25, 0.5, 1]
