"""What the agent costs when idle, and with many workers."""

import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.harness import main, report, runs, timed
from tests.rigs.clearml import isolated_server, stock_agent
from tests.support.agent import Agent
from tests.support.waiting import wait_for

IDLE_S = 20


def footprint(processes: list[psutil.Process]) -> tuple[float, float]:
    """MiB of proportional set size, and per cent of a core."""

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    before = cpu_s()
    time.sleep(IDLE_S)
    return sum(process.memory_full_info().pss for process in processes) / 2**20, (cpu_s() - before) * 100 / IDLE_S


def idle(root: Path) -> None:
    """Just after a task on each GPU, while the server is still polled fast. The GPUs are declared, not real."""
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
    report("8 GPU groups, just after work: memory (PSS)", {name: [each[0]] for name, each in figures.items()}, "MiB")
    report("8 GPU groups, just after work: CPU", {name: [each[1]] for name, each in figures.items()}, "%")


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
    main(idle, many_workers)
