"""What is deleted after a removal or a submit, and what is not."""

import random
import subprocess

from task_agent.dispatcher.janitor import REMOVED_SECRETS
from task_agent.dispatcher.store import StoreFailed, Submission
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec

HOUR_S = 3600


def test_a_removed_tasks_secret_is_in_none_of_the_databases_files(rig):
    rig.start().call(m.Drain(True))
    # With this seed, SQLite leaves copies of three of them in pages that it has rearranged.
    chance, secrets = random.Random(2), {}
    with rig.dispatcher.store.transaction():
        for _ in range(1500):
            secret = chance.randbytes(10).hex()
            task = spec("x" * chance.randrange(600), environment={"HF_TOKEN": secret})
            [id] = rig.dispatcher.lifecycle.submit([task], Submission("local", "default", 0), ())
            secrets[id] = secret.encode()
    order = chance.sample(list(secrets), len(secrets))
    for start in range(0, len(order), 100):
        rig.remove(*(removed := order[start : start + 100]))
        stored = subprocess.check_output(["cat", *rig.paths.internal.glob("tasks.db*")])
        assert [id for id in removed if secrets[id] in stored] == []


def test_a_rewrite_that_fails_frees_its_log_and_is_tried_again_less_and_less_often(drained, monkeypatch):
    tries = []

    def vacuum():
        tries.append(drained.clock.uptime())
        raise StoreFailed("database or disk is full")

    with monkeypatch.context() as full_disk:
        full_disk.setattr(drained.dispatcher.store.db, "vacuum", vacuum)
        drained.remove(drained.submit(environment={"HF_TOKEN": "a-long-secret-1"}))
        assert drained.database.with_name("tasks.db-wal").stat().st_size == 0
        drained.pass_time(100, step_s=5)
        assert 3 <= len(tries) <= 5
    drained.pass_time(600)
    assert drained.dispatcher.store.recall(REMOVED_SECRETS, bool) is None


def test_a_jump_of_the_clock_takes_nothing_from_a_submit_that_is_under_way(rig):
    request = m.Submit("token", spec())
    first = rig.start().call(request)
    rig.clock.step_wall(10_000 * HOUR_S)
    rig.pass_time(HOUR_S)
    assert rig.call(request) == first
