import os

from task_agent.node.disk.locks import locked, try_lock


def test_a_waiter_ends_up_with_the_file_that_newcomers_find(tmp_path):
    path = tmp_path / "entry.lock"
    holder = locked(path)
    holder.__enter__()

    def delete_and_release():
        path.unlink()
        holder.__exit__(None, None, None)

    with locked(path, wait=delete_and_release) as descriptor, path.open() as newcomer:
        assert os.path.sameopenfile(descriptor, newcomer.fileno())
        assert not try_lock(newcomer.fileno(), shared=True)
