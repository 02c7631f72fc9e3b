"""The local queue: beside pueue and task-spooler, and beside the same script started by hand."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uv import find_uv_bin

from benchmarks.harness import PACKAGES, main, make_repository, report, runs, stamp, timed, wheelhouse
from tests.support.agent import Agent
from tests.support.rigs import conda_tools
from tests.support.waiting import wait_for

SWEEP = 100


def since_now(command: list, label: str, **options: object) -> float:
    began = time.time()
    output = subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout
    return stamp(output, label) - began


def warm_starts(root: Path) -> None:
    ready, uv = root / "ready", find_uv_bin()
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, ready], check=True)
    install = ["pip", "install", "-q", "--compile-bytecode", "--no-index", "-f", wheelhouse(), *PACKAGES]
    subprocess.run([uv, *install, "--python", ready / "bin/python"], check=True)
    with Agent(root / "warm") as agent:
        agent.env["PIP_FIND_LINKS"] = str(wheelhouse())
        for files, file_bytes in ((0, 0), (2000, 10_000), (50_000, 2000)):
            make_repository(project := root / f"project{files}", files, file_bytes)
            options = {"cwd": project, "env": agent.env}
            first = since_now([agent.command, "run", "--env", "BENCH_IMPORTS=1", "train.py"], "FIRST", **options)
            wait_for(lambda: not agent.processes("compile"), timeout_s=300)
            for label, variable in (("FIRST", ""), ("IMPORTED", "1"))[: 2 if files == 2000 else 1]:
                ours = [agent.command, "run", "--env", f"BENCH_IMPORTS={variable}", "train.py"]
                by_hand = ["env", f"BENCH_IMPORTS={variable}", ready / "bin/python", "train.py"]
                samples: dict[str, list[float]] = {"task-agent run": [], "by hand, in a ready environment": []}
                for _ in range(runs(9 if files < 10_000 else 3)):
                    for name, command in zip(samples, (ours, by_hand), strict=True):
                        samples[name].append(since_now(command, label, **options))
                    wait_for(lambda: not any((agent.state / "tasks").glob(".trash/*")))
                if label == "FIRST":
                    samples["task-agent run, the project's first"] = [first]
                report(
                    f"Warm, {files + 2:,} files, to {'the first line' if label == 'FIRST' else 'imports done'}", samples
                )


@contextmanager
def pueue(root: Path) -> Iterator[list]:
    programs = conda_tools("pueue", "pueue") / "bin"
    home = ["env", *(f"{name}={root}" for name in ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME"))]
    with subprocess.Popen([*home, programs / "pueued"], stdout=subprocess.DEVNULL) as daemon:
        client = [*home, programs / "pueue"]
        wait_for(lambda: subprocess.run([*client, "parallel", "2"], capture_output=True, check=False).returncode == 0)
        try:
            yield client
        finally:
            daemon.terminate()


def sweeps(root: Path) -> None:
    def shell(script: str, *client: object, **options: object) -> float:
        command = ["sh", "-ec", script, "sh", *map(str, client)]
        return timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **options))

    values = ",".join(map(str, range(SWEEP)))
    each = f"for n in $(seq {SWEEP}); do"
    samples: dict[str, list[float]] = {}
    with Agent(root / "sweep") as agent, pueue(root) as their_client:
        agent.queue("default", "slots = 2")
        agent("run", "true")
        ours = {"cwd": agent.project, "env": agent.env}
        spooler = {"env": {**os.environ, "TS_SOCKET": str(root / "tsp"), "TS_SLOTS": "2", "TMPDIR": str(root)}}
        contenders = {
            "task-agent submit --sweep": (
                f'"$@" wait $("$@" submit --sweep n={values} true {{n}})',
                [agent.command],
                ours,
            ),
            "task-agent, one submit each": (f'"$@" wait $({each} "$@" submit true; done)', [agent.command], ours),
            "pueue": (f'{each} "$@" add true; done; "$@" wait -q', their_client, {}),
        }
        if shutil.which("tsp"):
            contenders["task-spooler"] = (f'{each} "$@" true; done; "$@" -w', ["tsp"], spooler)
        for _ in range(runs(3)):
            for name, (script, client, options) in contenders.items():
                samples.setdefault(name, []).append(shell(script, *client, **options))
        if shutil.which("tsp"):
            shell('"$@" -K', "tsp", **spooler)
    report(f"{SWEEP} times `true` on two slots", samples)


def running_speed(root: Path) -> None:
    script = "import time\nbegan = time.perf_counter()\nsum(n * n for n in range(40_000_000))\n"
    with Agent(root / "speed") as agent:
        agent.write("work.py", script + "print(time.perf_counter() - began)\n")
        python = os.path.realpath(
            agent("run", "--", "python", "-c", "import sys; print(sys.executable)").stdout.strip()
        )
        python = python if os.path.exists(python) else sys.executable
        samples: dict[str, list[float]] = {"task-agent run": [], "by hand": []}
        for _ in range(runs(7)):
            samples["task-agent run"].append(float(agent("run", "work.py").stdout))
            samples["by hand"].append(float(subprocess.check_output([python, "work.py"], cwd=agent.project)))
        report("A CPU-bound task's own time", samples)

        loud = ["sh", "-c", "yes 'a line of a training log, some sixty characters long .......' | head -c 1G"]
        with (root / "by-hand.log").open("wb") as log:
            by_hand = [timed(lambda: subprocess.run(loud, stdout=log, check=True))]
        secret = ("--env", "HF_TOKEN=CANARY123456")
        ours = [timed(lambda: agent("run", *secret, "--", *loud, stdout=subprocess.DEVNULL))]
        report("A task that prints 1 GiB", {"task-agent run, masked and streamed": ours, "by hand, to a file": by_hand})


if __name__ == "__main__":
    main(warm_starts, sweeps, running_speed)
