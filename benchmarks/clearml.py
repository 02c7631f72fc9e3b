"""task-agent beside clearml-agent, on one server and the same tasks. Name `tasks` or `idle` to run that part alone.

The server is the stand-in, or the one whose clearml.conf TASK_AGENT_TEST_CLEARML_CONFIG names. ClearML's programs
call outside hosts, so with a real server run this in a network namespace that holds nothing else.
"""

import itertools
import random
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from benchmarks.harness import PACKAGES, make_repository, report, runs, stamp, wheelhouse, workspace
from task_agent.clearml.source.poller import STARTED_S
from task_agent.node.disk.files import remove_tree
from tests.rigs.clearml import REAL_CONFIG, isolated_server, stock_agent
from tests.support.agent import Agent
from tests.support.rigs import python_tools
from tests.support.waiting import wait_for

ADDED = "tabulate"
IDLE_S = 30  # one period of both programs' worker reports
# Uncommitted changes to train.py.
IMPORTS = """\
diff --git a/train.py b/train.py
--- a/train.py
+++ b/train.py
@@ -2,0 +3 @@
+os.environ["BENCH_IMPORTS"] = "1"
"""
TICKS = """\
@@ -5,0 +7,2 @@
+print("PID", os.getpid())
+while not time.sleep(0.05): print("TICK", time.time(), flush=True)
"""
FAST = {"CLEARML_AGENT_QUEUE_POLL_FREQ_SEC": "0.25"}


class Contender(NamedTuple):
    name: str
    home: str  # those that share one share their caches, and only the first builds environments
    environment: dict = {}
    config: str = ""
    builds: bool = False
    period_s: float = 1.0  # at least one round of its polls and uploads


OURS = Contender("task-agent", "ours", builds=True)
CONTENDERS = (
    OURS,
    Contender("clearml-agent, polling at 0.25 s", "pip", FAST, builds=True),
    Contender("clearml-agent, defaults", "pip", period_s=5.0),
    Contender(
        "clearml-agent, 0.25 s, builds no environment", "none", FAST | {"CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1"}
    ),
    Contender("clearml-agent, 0.25 s, uv", "uv", FAST, "agent.package_manager.uv_replace_pip = true", builds=True),
)


class TaskFailed(Exception):
    pass


def start_stock(program, clearml, agent, *flags, environment=(), config=""):
    path = clearml.write_config(agent.home / "clearml.conf", f"agent.disable_agent_update_check = true\n{config}")
    env = {**agent.env, **dict(environment), "CLEARML_CONFIG_FILE": str(path), "TMPDIR": str(agent.home)}
    command = [*clearml.prefix, program, "daemon", "--queue", clearml.queue_name, *flags]
    return subprocess.Popen(command, env=env, cwd=agent.home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@contextmanager
def serving(contender, agent):
    with isolated_server() as clearml:
        if contender is OURS:
            clearml.start(agent)
        else:
            ready = python_tools("clearml-agent-ready", "clearml-agent==3.0.3", *PACKAGES) / "bin/clearml-agent"
            program = ready if contender.home == "none" else stock_agent()
            start_stock(
                program, clearml, agent, "--cpu-only", environment=contender.environment, config=contender.config
            )
        try:
            wait_for(clearml.workers, "the worker")
            yield clearml
        finally:
            agent.kill_all()


def measure(contender, clearml, script):
    """Yields (row, seconds)."""

    def submit(patch="", packages=PACKAGES):
        task = clearml.create(script={**script, "requirements": {"pip": "\n".join(packages)}, "diff": patch})
        return time.time(), clearml.enqueue(task)

    def finish(task, label="FIRST"):
        wait_for(lambda: clearml.status(task) not in ("queued", "in_progress"), "the task's end", timeout_s=600)
        if clearml.status(task) != "completed":
            raise TaskFailed(clearml.log(task)[-600:])
        wait_for(lambda: f"{label} " in output(task))
        return stamp(output(task), label)

    def output(task):
        return "\n".join(event["msg"] for event in clearml.events(task))

    def pause():
        time.sleep(0.5 + random.uniform(0, contender.period_s))  # not in step with anyone's polling

    if contender.builds or contender.home == "none":
        pause()
        began, task = submit(IMPORTS)
        took_s = finish(task, "IMPORTED") - began
        if contender.builds:
            yield "first-ever environment, enqueue to imports done", took_s
    if contender is OURS:  # its bytecode is compiled beside the first task, and is no part of a warm start
        finish(submit(IMPORTS)[1])

    pause()
    began, task = submit(IMPORTS + TICKS)
    wait_for(lambda: "TICK " in output(task) or clearml.status(task) == "failed", timeout_s=600)
    if "TICK " not in (log := output(task)):
        raise TaskFailed(log[-600:])
    yield "warm, enqueue to first line", stamp(log) - began
    yield "warm, enqueue to imports done", stamp(log, "IMPORTED") - began
    for _ in range(20):
        time.sleep(contender.period_s / 20)
        newest = stamp("\n".join(reversed(output(task).splitlines())), "TICK")
        yield "age of the newest log line on the server", time.time() - newest
    time.sleep(random.uniform(0, contender.period_s))
    process, began = psutil.Process(int(stamp(log, "PID"))), time.time()
    clearml.call("tasks.stop", task=task)
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.005)
    yield "stop request to process gone", time.time() - began

    sweep = [submit() for _ in range(8 if contender is OURS else 2)]
    starts = [finish(task) for _, task in sweep]
    yield from (("each task of a sweep", later - earlier) for earlier, later in itertools.pairwise(starts))

    if contender.builds:
        pause()
        began, task = submit(IMPORTS, packages=(*PACKAGES, ADDED))
        yield "one package added, enqueue to imports done", finish(task, "IMPORTED") - began


def new_agent(folder, wheels):
    agent = Agent(folder)
    agent.env["PIP_FIND_LINKS"] = str(wheels)
    if folder.name == "uv":
        (agent.home / "uv.toml").write_text(f'no-index = true\nfind-links = ["{wheels}"]\n')
        agent.env["UV_CONFIG_FILE"] = str(agent.home / "uv.toml")
    return agent


def tasks(folder):
    """Each round takes a sample of every figure, and starts from empty caches."""
    commit = make_repository(folder / "repository")
    script = {"repository": f"file://{folder}/repository", "version_num": commit, "entry_point": "train.py"}
    script["binary"] = "python{}.{}".format(*sys.version_info)
    wheels = wheelhouse(ADDED, "pip<22.3", "setuptools", "wheel", "uv")  # clearml-agent installs the last four
    rows = defaultdict(lambda: defaultdict(list))
    for number in range(runs(3)):
        agents = {home: new_agent(folder / "round" / home, wheels) for home in {each.home for each in CONTENDERS}}
        for contender in CONTENDERS:
            print(f"round {number + 1}: {contender.name}", flush=True)
            with serving(contender, agents[contender.home]) as clearml:
                try:
                    for row, seconds in measure(contender, clearml, script):
                        rows[row][contender.name].append(seconds)
                except TaskFailed as error:
                    if contender is OURS:
                        raise
                    print(f"a task failed, so its later rows lack this sample. Its log ends:\n{error}")
        remove_tree(folder / "round")
    for row, samples in rows.items():
        report(f"ClearML ({'real server' if REAL_CONFIG else 'stand-in'}): {row}", samples)


def idle(folder):
    """Always on stand-ins, which count requests. The GPUs are declared, not real."""
    gpus = [str(number) for number in range(8)]
    ours, theirs = Agent(folder / "idle-ours"), Agent(folder / "idle-theirs")
    with isolated_server(real=False) as our_server, isolated_server(real=False) as their_server:
        sides = {"task-agent": (ours, our_server), "eight clearml-agent daemons": (theirs, their_server)}
        try:
            ours.configure(gpus=gpus)
            our_server.start(ours, "gpus_per_task = 1")
            eased_at = time.monotonic() + STARTED_S + 2
            for gpu in gpus:
                start_stock(stock_agent(), their_server, theirs, "--gpus", gpu)
                wait_for(lambda gpu=gpu: len(their_server.workers()) > int(gpu), "clearml-agent")
            wait_for(lambda: len(our_server.workers()) == len(gpus), "task-agent")

            def used(agent, clearml):
                return clearml.server.requests.total(), sum(sum(p.cpu_times()[:2]) for p in agent.processes())

            time.sleep(max(eased_at - time.monotonic(), 2))
            before = {name: used(*side) for name, side in sides.items()}
            time.sleep(IDLE_S)
            after = {name: used(*side) for name, side in sides.items()}
            memory = {
                name: [sum(p.memory_full_info().pss for p in a.processes()) / 2**20] for name, (a, _) in sides.items()
            }
        finally:
            ours.kill_all()
            theirs.kill_all()
    for index, (what, scale, unit) in enumerate((("requests", 60, "/min"), ("CPU", 100, "%"))):
        rates = {name: [(after[name][index] - before[name][index]) * scale / IDLE_S] for name in sides}
        report(f"ClearML (stand-in), idle with 8 GPUs: {what}", rates, unit)
    report("ClearML (stand-in), idle with 8 GPUs: memory (PSS)", memory, "MiB")


def main():
    print(f"ClearML server: {'the one in ' + REAL_CONFIG if REAL_CONFIG else 'the stand-in'}")
    with workspace() as folder:
        for part in sys.argv[1:] or ("tasks", "idle"):
            {"tasks": tasks, "idle": idle}[part](folder)


if __name__ == "__main__":
    main()
