"""What the agent costs when idle, and with many tasks or workers."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from benchmarks.harness import report, runs, timed, workspace
from task_agent.dispatcher.ledger import Ledger
from task_agent.dispatcher.scheduler import Group
from task_agent.dispatcher.store import Store
from tests.rigs.clearml import isolated_server, stock_agent
from tests.support.agent import Agent
from tests.support.waiting import wait_for

STORED = 100_000
IDLE_S = 20


def commands(root: Path) -> None:
    """The finished tasks are copies of a real one, put straight into the database. The queued ones are a real sweep."""
    with Agent(root) as agent:
        agent.queue("default", "")
        agent.queue("waiting", 'gpu_groups = ["0"]')
        agent.write("train.py", "")
        agent("run", "train.py")

        def measure(title: str) -> None:
            asked = (("ls",), ("ls", "--json"), ("status",), ("show", "1"), ("submit", "-q", "waiting", "train.py"))
            samples = {" ".join(args): [timed(lambda a=args: agent(*a)) for _ in range(runs(9))] for args in asked}
            samples["run, to its end"] = [timed(lambda: agent("run", "train.py")) for _ in range(runs(9))]
            report(title, samples)

        measure("Commands, with few tasks stored")
        agent("daemon", "--stop")
        store = Store(agent.state / "internal")
        ledger, spec, model = Ledger(store), store.spec("1"), store.attempt("1", 1)
        with store.transaction():
            for task in ledger.submit([spec] * STORED, model.queue, ()):
                attempt = ledger.lease(task, model.queue, Group("cpu"))
                ledger.claimed(attempt.id, spec)
                ledger.advance(attempt.id, replace(model.progress))
                ledger.reported(attempt.id)
        grid = [f"--sweep={key}={','.join(map(str, range(10)))}" for key in "abcde"]
        took_s = timed(lambda: agent("submit", "-q", "waiting", *grid, "train.py", "{a}{b}{c}{d}{e}"))
        report(f"Submitting a sweep of {STORED:,}", {"task-agent": [took_s]})
        measure(f"Commands, with {STORED:,} finished and {STORED:,} queued")


def footprint(processes: list[psutil.Process]) -> tuple[float, float]:
    """MiB of proportional set size, and per cent of a core."""

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    before = cpu_s()
    time.sleep(IDLE_S)
    return sum(process.memory_full_info().pss for process in processes) / 2**20, (cpu_s() - before) * 100 / IDLE_S


def idle(root: Path) -> None:
    """The GPUs are declared, not real."""
    gpus, figures = [str(number) for number in range(8)], {}
    with isolated_server() as server:
        with Agent(root / "ours") as agent:
            agent.configure(gpus=gpus)
            agent.queue("default", "gpu_groups = auto")
            server.serve(agent, "gpus_per_task = 1")
            agent("daemon", "--detached")
            wait_for(lambda: len(server.workers()) == len(gpus))
            agent("wait", *agent.submit("--sweep", f"n={','.join(gpus)}", "sleep", "2.{n}").split())
            figures["task-agent, a local and a ClearML queue"] = footprint(agent.processes())
            agent("daemon", "--stop")
        env = {**agent.env, "CLEARML_CONFIG_FILE": str(server.write_config(root / "clearml.conf"))}
        theirs = [*server.prefix, stock_agent(), "daemon", "--foreground", "--queue", server.queue_name, "--gpus"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons = [psutil.Popen([*theirs, gpu], env={**env, "CLEARML_WORKER_ID": f"w{gpu}"}, **quiet) for gpu in gpus]
        try:
            wait_for(lambda: {f"w{gpu}" for gpu in gpus} <= set(server.workers()))
            figures["eight clearml-agent daemons"] = footprint(daemons)
        finally:
            for daemon in daemons:
                daemon.kill()
    report("Idle with 8 GPU groups: memory (PSS)", {name: [each[0]] for name, each in figures.items()}, "MiB")
    report("Idle with 8 GPU groups: CPU", {name: [each[1]] for name, each in figures.items()}, "%")


def many_workers(root: Path) -> None:
    with Agent(root) as agent:
        agent.configure(gpus=[str(number) for number in range(64)])

        def start() -> None:
            agent("daemon", "--detached")
            wait_for(lambda: all(worker["pid"] for worker in agent.json("status")["workers"]))

        report("64 workers: until all are up", {"task-agent": [timed(start)]})
        agent("run", "true")
        sweep = ("--sweep", f"n={','.join(map(str, range(640)))}", "true", "{n}")
        report(
            "64 workers: 640 times `true`",
            {"task-agent": [timed(lambda: agent("wait", *agent.submit(*sweep).split()))]},
        )
        report("64 workers: status", {"task-agent": [timed(lambda: agent("status")) for _ in range(runs(9))]})
        memory, cpu = footprint(agent.processes())
        print(f"  idle: {memory:.0f} MiB, {cpu:.1f}% of a core")


if __name__ == "__main__":
    for part in (commands, idle, many_workers):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with workspace() as folder:
                part(folder)
