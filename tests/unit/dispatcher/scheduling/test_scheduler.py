"""The scheduler, as a pure function."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from task_agent.dispatcher.scheduling.scheduler import Demand, Group, Lease, schedule
from task_agent.model.attempt import Gpu

GPUS = [Gpu(id) for id in ("0", "1", "2", "3", "3:0", "3:1")]
WHOLE = tuple(GPUS[:4])
groups = st.lists(st.sampled_from(GPUS), min_size=1, max_size=3).map(Group.of)
places = st.one_of(
    st.fixed_dictionaries({"groups": st.lists(groups, min_size=1, max_size=3).map(tuple)}),
    st.builds(
        lambda fewest, more: {"pool": WHOLE, "fewest": fewest, "most": fewest + more},
        st.integers(1, 4),
        st.integers(0, 2),
    ),
)


def silicon(gpus):
    """What a group really occupies, worked out apart from the scheduler's own rule."""
    return {part for gpu in gpus for part in (["3:0", "3:1"] if gpu.id == "3" else [gpu.id])}


def simulate(queues, finishing, steps):
    """Every queue is always full. Yields the leases after each start."""
    leases, turns = [], {}
    for step in range(1, steps):
        demands = [Demand(name, "task", turn=turns.get(name, 0), **keys) for name, keys in queues.items()]
        if decision := schedule(demands, leases):
            demand, group = decision
            turns[demand.queue] = step
            leases.append(Lease(demand.queue, group.worker, group.gpus, demand.slots))
            yield leases
        else:
            assert leases, "nothing runs, and nothing starts"
            leases.pop(finishing(leases))


@given(st.lists(st.tuples(places, st.integers(1, 3), st.integers(0, 1)), min_size=1, max_size=5), st.randoms())
def test_gpus_are_shared_only_as_every_holder_allows(queues, random):
    queues = {f"q{n}": {**place, "slots": slots, "priority": rank} for n, (place, slots, rank) in enumerate(queues)}
    for leases in simulate(queues, lambda leases: random.randrange(len(leases)), 60):
        for one, other in itertools.combinations(leases, 2):
            assert one.gpus == other.gpus or not silicon(one.gpus) & silicon(other.gpus)
        for lease in leases:
            assert sum(other.gpus == lease.gpus for other in leases) <= lease.slots


@given(st.lists(st.tuples(places, st.integers(1, 2)), min_size=1, max_size=5))
def test_no_queue_of_equal_priority_is_starved(queues):
    queues = {f"q{n}": {**place, "slots": slots} for n, (place, slots) in enumerate(queues)}
    started = [leases[-1].queue for leases in simulate(queues, lambda leases: 0, 400)]
    assert set(started[len(started) // 2 :]) == set(queues)


def test_a_gpu_that_is_someone_elses_holds_nothing_back():
    pair = Demand("pair", "a", turn=0, groups=(Group.of(GPUS[:2]),))
    single = Demand("single", "b", turn=1, groups=(Group.of(GPUS[:1]), Group.of(GPUS[1:2])))
    assert schedule([pair, single], [], unusable=[Gpu("0")]) == (single, Group.of([Gpu("1")]))


def test_a_gpu_that_was_leased_by_its_uuid_is_not_leased_again_by_its_index():
    declared, detected = Gpu("GPU-8f6d", "GPU-8f6d"), Gpu("0", "GPU-8f6d0c1e", "H100")
    leases = [Lease("q", Group.of([declared]).worker, (declared,), 1)]
    assert schedule([Demand("q", "2", groups=(Group.of([detected]),))], leases) is None


def test_a_higher_priority_keeps_its_gpu_while_its_worker_starts():
    first = Group.of(WHOLE[:1])
    urgent = Demand("urgent", "1", priority=10, groups=(first,), awaited_workers=(first.worker,))
    other = Demand("other", "2", pool=WHOLE[:2], fewest=1, most=1)
    assert schedule([urgent, other], []) == (other, Group.of(WHOLE[1:2]))
