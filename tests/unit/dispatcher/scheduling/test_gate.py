"""What keeps every task from starting."""

import errno

from msgspec.structs import replace

from task_agent.dispatcher.scheduling import gate
from task_agent.protocol import messages as m


def test_after_a_failed_write_nothing_starts_or_is_blamed_until_one_succeeds(mixed):
    first, second = mixed.start().submit(), mixed.submit()
    mixed.dispatcher.store.db.run("PRAGMA query_only = ON")
    mixed.end(first)
    assert "cannot be written" in mixed.status().problems[0]
    assert "cannot be written" in mixed.show(second).waiting
    mixed.dispatcher.store.db.run("PRAGMA query_only = OFF")
    mixed.pass_time(3)
    mixed.end(second)
    assert (mixed.states(), mixed.status().problems) == ({"1": "success", "2": "success"}, ())


def test_a_shutdown_stops_the_other_tasks_when_the_backend_of_one_no_longer_loads(rig, caplog):
    rig.configure(default="slots = 2")
    orphan, other = rig.start().submit(), rig.submit()
    store = rig.dispatcher.store
    attempt = store.attempt(orphan, 1)
    with store.transaction():
        store.put_attempt(replace(attempt, queue=replace(attempt.queue, backend="uninstalled")))
    rig.call(m.Interrupt())
    assert store.attempt(other, 1).outcome.reason == "interrupted"
    assert (rig.states()[orphan], store.attempt(orphan, 1).stop) == ("running", None)
    assert 'task 1 cannot be stopped for the shutdown: there is no backend "uninstalled"' in caplog.text


def test_a_shutdown_stops_tasks_on_a_full_disk(rig, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    task = rig.start().submit()
    monkeypatch.setattr(gate, "write_atomically", write)
    rig.call(m.Interrupt())
    assert rig.dispatcher.store.attempt(task, 1).outcome.reason == "interrupted"
    assert rig.status().draining
