from task_agent.backend import Backend, ProcessBackend


def test_a_backend_that_runs_tasks_elsewhere_is_not_taken_to_run_them_on_the_host():
    class Images(Backend):
        runs_images = True

    class Cluster(Backend):
        places_tasks = True

    class Both(ProcessBackend):
        runs_images = runs_on_host = True

    assert [kind.runs_on_host for kind in (ProcessBackend, Images, Cluster, Both)] == [True, False, False, True]
