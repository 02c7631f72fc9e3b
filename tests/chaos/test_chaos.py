import pytest

from tests.chaos.storm import Storm

# Each takes one safeguard out of the daemon's processes, as Python starts.
SABOTAGE = {
    "shared gpu": "import task_agent.dispatcher.scheduler as m; m.overlap = lambda *_: False",
    "a secret is in its log": "import task_agent.host.logs as m; m.mask = lambda data, _: data",
    "a gap, a repeat or disorder": (
        "import task_agent.host.logs as m; m.mask = lambda data, _: data.replace(b' 0 ', b' 1 ')"
    ),
}


def test_the_promises_hold_through_kills_and_server_faults(agent, stand_in):
    storm = Storm(agent, stand_in, seed=1)
    assert storm.rage(kills=50, at_least=20) == []
    assert set(storm.kills) >= {"dispatcher", "worker"}


@pytest.mark.parametrize("finding", SABOTAGE)
def test_the_checker_notices_a_missing_safeguard(agent, finding):
    (agent.root / "sitecustomize.py").write_text(
        f"import sys\nif 'task_agent.supervisor' in sys.orig_argv:\n    {SABOTAGE[finding]}\n"
    )
    agent.env["PYTHONPATH"] = str(agent.root)
    storm = Storm(agent)
    pair = agent.config / "queues.d/pair.conf"
    pair.write_text(pair.read_text().replace('"0,1", "1,2"', '"0,1,2"'))  # so that it overlaps whichever GPU comes next
    agent("daemon", "--detached")
    # The first holds its GPUs until it is aborted, so the overlap does not depend on timing.
    holder = storm.submit_now("pair", lines=1, pause_s=3600 if finding == "shared gpu" else 0)
    agent.wait_for_output(holder, "line")
    agent.wait(storm.submit_now("single", lines=3))
    agent("abort", holder)
    assert any(finding in broken for broken in storm.verdict())
