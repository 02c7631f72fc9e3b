"""The checker passes each scenario on the agent as it is, and fails it once the guard that it needs is taken out.

No scenario depends on timing: tasks wait at a gate while the fault is inflicted.
"""

import re
import textwrap
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import pytest

from tests.chaos.plans import OUTPUT
from tests.chaos.storm import CLOCK_STEP_S, Storm
from tests.rigs.power import Power
from tests.rigs.wall_clock import WallClock
from tests.support.agent import Agent
from tests.support.waiting import wait_for

ALPHA = {"alpha": "1.0"}
MODULE_START = b"# alpha 1.0"  # of alpha/layers.py


class Guard(NamedTuple):
    scenario: Callable[[Storm], None]
    sabotage: str  # runs in the daemon's processes as Python starts
    findings: list[str]  # patterns, each of which the checker must then report
    quicker: Callable[[Storm], None] | None = None  # without the guard, in place of a long wait for what never comes
    cuts_power: bool = False
    steps_clock: bool = False
    gpus: bool = True  # without them, one worker runs every task


def start_gated(storm, queue="single", **fields):
    name = storm.submit_now(queue, gated=True, **fields)
    storm.wait_at_gate(name)
    return name


def run(storm, queue="single", **fields):
    name = storm.submit_now(queue, **fields)
    storm.wait(name)
    return name


def ask_for_held_gpu(storm, holder):
    """Both groups of the queue `pair` have GPU 1."""
    name = storm.submit_now("pair")

    def is_decided():
        return storm.observe() and (storm.runs(name) or "in use" in storm.reports[name].message)

    wait_for(is_decided, "the second task to start or to be held back")
    if storm.runs(name):
        storm.wait(name)
    storm.open_gate(holder)


def want_one_gpu_twice(storm):
    ask_for_held_gpu(storm, start_gated(storm, "pair"))


def print_lines(storm):
    run(storm, lines=3)


def cut_power_after_completion(storm):
    linked = storm.data / "linked"
    first = storm.submit("single", writes=[OUTPUT, "linked/model.pt", f"{storm.data}/absolute.pt"], link=str(linked))
    second = storm.submit("single", writes=["model.pt"], in_place=True)
    storm.wait(first)
    storm.wait(second)
    storm.cut_power()
    run(storm, after=first)


def is_module(path):
    """By its content, since uv's cache has it under other names too."""
    return path.read_bytes().startswith(MODULE_START)


def cut_power_after_build(storm):
    name = start_gated(storm, packages=ALPHA)
    storm.cut_power(written_back=lambda path: not is_module(path))  # every record says that it is whole
    storm.open_gate(name)


def cut_power_after_download(storm):
    """The environment is lost, and of uv's cache only the records are left, from which it would be built again."""
    name = start_gated(storm, packages=ALPHA)
    storm.cut_power(written_back=lambda path: "/cache/uv/" in str(path) and not is_module(path))
    storm.open_gate(name)


def patch_shared_package(storm):
    neighbour = start_gated(storm, packages=ALPHA)
    run(storm, packages=ALPHA, tampers="append")
    storm.open_gate(neighbour)
    run(storm, packages=ALPHA)


def write_under_agents_names(storm):
    run(storm, writes=["../progress.json", "../task.log", "../backend/model.pt", "../private/model.pt"])


def write_file_with_old_time(storm):
    run(storm, writes=["model.pt"], backdates=True)


def step_clock_past_timeout(storm):
    name = start_gated(storm)
    storm.step_clock(CLOCK_STEP_S)
    storm.kill("worker")  # its successor works out the deadline at once
    run(storm, overruns_s=60)  # by this one's timeout, it has acted on the earlier one
    storm.open_gate(name)


def break_backend_for_one_task(storm, overruns_s=60):
    cursed = start_gated(storm, "shaky")
    storm.shake_backend(inspect=[cursed])
    name = storm.submit_now("shaky", overruns_s=overruns_s)
    wait_for(lambda: storm.observe() and (storm.reports[name].result == "timeout" or has_exited(storm, name)))
    storm.shake_backend()
    storm.open_gate(cursed)


def has_exited(storm, name):
    return any(run.noted("exit") for run in storm.runs(name))


def lose_database(storm):
    holder = start_gated(storm, "pair")
    storm.agent("daemon", "--stop")
    storm.damage_file(storm.agent.state / "internal/tasks.db", "deleted")
    storm.start_daemon()
    ask_for_held_gpu(storm, holder)


def damage_snapshot_store(storm):
    """The damage falls on an untracked file, since the store also has each committed one in the history's pack."""
    run(storm)
    (storm.agent.project / "0/table.bin").write_bytes(storm.random.randbytes(200_000))
    run(storm)
    packs = (storm.agent.state / "internal/snapshots").glob("*/objects/pack/*.pack")
    storm.damage_file(max(packs, key=lambda pack: pack.stat().st_size), "zeroed")
    storm.submit_now("single")


def damage_cached_package(storm):
    run(storm, packages=ALPHA)
    storm.damage_file(next((storm.agent.state / "cache/envs").rglob("alpha/layers.py")), "zeroed")
    run(storm, packages=ALPHA)


GUARDS = {
    "leases": Guard(
        want_one_gpu_twice,
        "import task_agent.dispatcher.scheduling.scheduler as m; m.overlap = lambda *_: False",
        ["shared gpu"],
    ),
    "masking": Guard(
        print_lines,
        "from task_agent.node.logs.masking import Masker; Masker.mask = lambda _, data: bytearray(data)",
        ["a secret is in its log"],
    ),
    "whole logs": Guard(
        print_lines,
        """
        from task_agent.node.logs.masking import Masker
        mask = Masker.mask
        Masker.mask = lambda self, data: mask(self, data).replace(b" 0 ", b" 1 ")
        """,
        ["a gap, repeat or disorder"],
    ),
    "sync before completed": Guard(
        cut_power_after_completion,
        "import task_agent.worker.finishing as m; m.sync_disks = lambda *_: None",
        [
            "its file .*output/model.pt",
            "its file .*linked/model.pt",
            "its file .*t001/model.pt",
            "a gap",
            "did not get",
        ],
        cuts_power=True,
    ),
    "verified environments": Guard(
        cut_power_after_build,
        "import task_agent.envs.cache.integrity as m; m.changes = lambda *_: []; m.flush = lambda _: None",
        ["given the wrong alpha/layers.py"],
        cuts_power=True,
    ),
    "verified downloads": Guard(
        cut_power_after_download,
        """
        import task_agent.envs.cache.integrity as m; m.flush = lambda _: None
        m.DownloadCache.install = lambda self, run: run()
        m.DownloadCache.repair = lambda self: False
        """,
        ["given the wrong alpha/layers.py"],
        cuts_power=True,
    ),
    "protected packages": Guard(
        patch_shared_package,
        "import task_agent.envs as m; m.private_view = lambda *_: None",
        ["t000.*given the wrong alpha/"],
    ),
    "two trees": Guard(
        write_under_agents_names,
        """
        from task_agent.node.attempts.folder import AttemptFolder
        apart = AttemptFolder.of
        AttemptFolder.of = lambda paths, id: AttemptFolder(*[apart(paths, id).workspace] * 2)
        """,
        ["its file is gone: .*private/model.pt", "its file is not what it wrote: .*progress.json"],
    ),
    "inventory": Guard(
        write_file_with_old_time,
        """
        import os, time
        from task_agent.node.attempts.inventory import Inventory
        written, began = Inventory.written, time.time()
        Inventory.written = lambda *a, **k: [path for path in written(*a, **k) if os.path.getmtime(path) > began]
        """,
        ["its file is gone"],
    ),
    "the boot's clock": Guard(
        step_clock_past_timeout,
        "from task_agent.node.clock import Clock; Clock.seconds_until = lambda self, moment: moment.wall - self.wall()",
        ["its timeout fired early"],
        steps_clock=True,
        gpus=False,
    ),
    "isolated backend errors": Guard(
        break_backend_for_one_task,
        """
        from task_agent.worker.poller import StatusPoller
        StatusPoller._isolate = lambda self, watch, error, retry_s: setattr(watch, "call", None)
        """,
        ["its timeout never fired"],
        quicker=partial(break_backend_for_one_task, overruns_s=3),
        gpus=False,
    ),
    "live attempts": Guard(
        lose_database,
        "import task_agent.node.attempts.live_attempts as m; m.register = lambda *_: None",
        ["shared gpu"],
    ),
    "healing of snapshots": Guard(
        damage_snapshot_store,
        """
        import task_agent.code.seal as m; m.Seal.is_intact = lambda self: self.path.exists()
        import task_agent.code.snapshot_store as m; m._repair = lambda *_: None
        """,
        ["t002.*(setup-failed|its submit was refused)"],
    ),
    "healing of the cache": Guard(
        damage_cached_package,
        "import task_agent.envs.cache.integrity as m; m.changes = lambda *_: []",
        ["t001.*given the wrong alpha/layers.py"],
    ),
}


@contextmanager
def storm_for(agent, guard, sabotage=""):
    with ExitStack() as stack:
        power = stack.enter_context(Power(agent)) if guard.cuts_power else None
        clock = WallClock(agent) if guard.steps_clock else None
        storm = Storm(agent, gpus=guard.gpus, power=power, clock=clock, hostile=True)
        (storm.plugins / "sitecustomize.py").write_text(
            f"import sys\nif 'task_agent.supervisor' in sys.orig_argv:\n    exec({textwrap.dedent(sabotage)!r})\n"
        )
        agent("daemon", "--detached")
        yield storm


@pytest.mark.parametrize("name", GUARDS)
def test_the_promises_hold_with_the_guard(agent, name):
    with storm_for(agent, GUARDS[name]) as storm:
        GUARDS[name].scenario(storm)
        assert storm.verdict() == []


@pytest.mark.parametrize("name", GUARDS)
def test_the_checker_fails_without_the_guard(tmp_path, name):
    guard = GUARDS[name]
    for number in range(5):
        with Agent(tmp_path / str(number)) as agent, storm_for(agent, guard, guard.sabotage) as storm:
            canary = agent.state / "canary"
            canary.write_bytes(MODULE_START)
            (guard.quicker or guard.scenario)(storm)
            broken = "\n".join(storm.verdict())
            missed = [finding for finding in guard.findings if not re.search(finding, broken)]
            # Any process on this machine that calls sync() stands in for the guard. Only that earns another try.
            if not (missed and guard.cuts_power and canary.exists() and is_module(canary)):
                break
    assert missed == [], broken
