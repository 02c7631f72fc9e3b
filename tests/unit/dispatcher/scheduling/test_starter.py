"""Which tasks get a lease."""


def test_a_source_cannot_take_over_a_local_tasks_id(mixed, source):
    mixed.start().run()
    source.waiting["first"] = ["1", "7"]
    mixed.end("7")
    assert (mixed.run(), mixed.launched) == ("8", ["1.1", "7.1", "8.1"])


def test_a_gpu_is_free_while_files_are_synced_and_what_comes_after_waits(mixed):
    first = mixed.start().submit()
    mixed.submit(after=[first])
    mixed.submit()
    mixed.workers["gpu0"].update("1.1", released_at=1.0)
    mixed.settle()
    assert (mixed.states(), mixed.status().gpus[0].tasks) == ({"1": "running", "2": "queued", "3": "running"}, ("3",))
