"""Short storms on the venv backend. `make chaos` runs many longer ones."""

import pytest

from tests.chaos.long_run import full_storm


@pytest.mark.parametrize("seed", [0, 1], ids=["as root", "as an ordinary user"])
def test_the_promises_hold_through_every_kind_of_fault(agent, stand_in, seed):
    with full_storm(agent, stand_in, seed) as storm:
        assert storm.rage(kills=18, cuts=2, damages=True, at_least=20) == []
    assert set(storm.done) >= {"supervisor", "dispatcher", "worker", "shim", "power cut", "clock step", "damaged file"}
