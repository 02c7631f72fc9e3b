"""Each command, with few tasks stored and with many."""

import subprocess
from pathlib import Path

from msgspec.structs import replace

from benchmarks.harness import main, runs, table, timed
from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.scheduling.scheduler import Group
from task_agent.dispatcher.store import Store, Submission
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from tests.support.agent import Agent

STORED = 100_000
AT_ONCE = 10_000
REPEATABLE = (
    *("ls", "ls --json", "ls --state failed", "ls --queue default", "status", "show 1", "logs 1", "wait 1"),
    *("submit -q waiting train.py", "run train.py", "reload", "drain", "resume", "config check", "cache", "top"),
    *("doctor", "--help"),
)


def each_command(agent: Agent, title: str) -> None:
    samples: dict[str, list[float]] = {}

    def measure(name: str, *more: str) -> None:
        samples.setdefault(name, []).append(
            timed(lambda: agent(*name.split(), *more, code=None if name == "doctor" else 0))
        )

    for _ in range(runs(7)):
        for command in REPEATABLE:
            measure(command)
        task = agent.submit("-q", "waiting", "train.py")
        for command in ("abort", "retry", "rm"):
            measure(command, task)
    for _ in range(runs(3)):
        measure("daemon --stop")
        measure("daemon --detached")
    table(title, samples)


def store_finished(agent: Agent) -> None:
    """Copies of a real task, put straight into the database."""
    agent("daemon", "--stop")
    paths = Paths(agent.config, agent.state, agent.state / "cache")
    store = Store(paths)
    lifecycle, spec, model = Lifecycle(store, paths, Clock()), store.spec("1"), store.attempt("1", 1)
    with store.transaction():
        for task in lifecycle.submit([spec] * STORED, Submission("local", model.queue.name, model.created_at), ()):
            attempt = lifecycle.lease(task, model.queue, Group("cpu"))
            lifecycle.claimed(attempt.id, spec)
            lifecycle.advance(attempt.id, replace(model.progress))
            lifecycle.reported(attempt.id)
    store.close()
    agent("daemon", "--detached")


def commands(root: Path) -> None:
    with Agent(root) as agent:
        agent.queue("default", "")
        agent.queue("waiting", 'gpu_groups = ["0"]')
        agent.write("train.py", "")
        agent("run", "train.py")
        each_command(agent, "Commands, with few tasks stored")

        store_finished(agent)
        grid = [f"--sweep={key}={','.join(map(str, range(10)))}" for key in "abcde"]
        ids: list[str] = []
        sweep_s = timed(lambda: ids.extend(agent.submit("-q", "waiting", *grid, "train.py", "{a}{b}{c}{d}{e}").split()))
        each_command(agent, f"Commands, with {STORED:,} finished and {STORED:,} queued")

        bulk = {f"submit, a sweep of {STORED:,}": [sweep_s]}
        for command in ("ls --all", "ls --all --json"):
            bulk[command] = [timed(lambda c=command: agent(*c.split(), stdout=subprocess.DEVNULL))]
        for command, code in (("abort", 0), ("wait", 1), ("rm", 0)):
            bulk[f"{command}, {AT_ONCE:,} ids"] = [timed(lambda c=command, n=code: agent(c, *ids[:AT_ONCE], code=n))]
        table("Many tasks at once", bulk)


if __name__ == "__main__":
    main(commands)
