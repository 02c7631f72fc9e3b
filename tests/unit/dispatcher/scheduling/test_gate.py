"""What keeps every task from starting."""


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
