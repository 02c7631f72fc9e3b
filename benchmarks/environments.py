"""Building and reusing environments through `task-agent run`, beside a virtual environment filled by pip.

Name `science` or `torch` to run that part alone. benchmarks.clearml times the first part's work beside clearml-agent.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict

from benchmarks.harness import PACKAGES, SCRIPT, report, runs, stamp, wheelhouse, workspace
from task_agent.node.disk.files import remove_tree, walk
from tests.support.agent import Agent
from tests.support.rigs import cached, python_tools
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

TORCH = os.environ.get("BENCH_TORCH", "torch==2.13.0")


def start(folder, wheels):
    agent = Agent(folder)
    agent.env["PIP_FIND_LINKS"] = f"{wheels} {agent.wheels}"
    agent.write("train.py", SCRIPT)
    agent("run", "--", "true")
    return agent


def run(agent, packages, label):
    options = [f"--package={package}" for package in packages] + ["--env=BENCH_IMPORTS=1"] * (label == "IMPORTED")
    began = time.time()
    return stamp(agent("run", *options, "train.py").stdout, label) - began


def by_hand(agent, packages):
    """Installs over what is there, so that the second call has only the added package to do."""
    began, python = time.time(), agent.root / "by-hand/bin/python"
    if not python.exists():
        subprocess.run([python_tools("pip") / "bin/python", "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], env=agent.env, check=True)
    output = subprocess.check_output([python, agent.project / "train.py"], env={"BENCH_IMPORTS": "1"}, text=True)
    return stamp(output, "IMPORTED") - began


def settle(agent):
    bases = [path for path in (agent.state / "cache/envs").iterdir() if "." not in path.name]
    wait_for(lambda: all((base / ".notes/compiled").exists() for base in bases), "bytecode", timeout_s=900)


def megabytes(folder):
    return sum({entry.inode(): entry.stat(follow_symlinks=False).st_blocks for entry in walk(folder)}.values()) / 2048


def science(folder):
    rows = defaultdict(lambda: defaultdict(list))
    for number in range(runs(3)):
        with start(folder / f"science-{number}", wheelhouse()) as agent:
            build_wheel(agent.wheels, "added")
            more = (*PACKAGES, "added")
            for row, packages in {"first-ever": PACKAGES, "one package added": more, "warm": more}.items():
                rows[row]["task-agent"].append(run(agent, packages, "IMPORTED"))
                settle(agent)
                rows[row]["venv and pip by hand"].append(by_hand(agent, packages))
    for row, samples in rows.items():
        report(f"Environments: {row}, to imports done", samples)


def torch(folder):
    download = [python_tools("pip") / "bin/pip", "download", "--quiet", "--only-binary=:all:", TORCH, "--dest"]
    wheels = cached("torch", (sys.version, TORCH), lambda path: subprocess.run([*download, path], check=True))
    first_ever = []
    for number in range(runs(3) - 1):
        with start(folder / f"torch-{number}", wheels) as agent:
            first_ever.append(run(agent, [TORCH], "FIRST"))
        remove_tree(agent.root)
    with start(folder / "torch", wheels) as agent:
        first_ever.append(run(agent, [TORCH], "FIRST"))
        report(f"Environments: first-ever with {TORCH}, to first line", {"task-agent": first_ever})
        settle(agent)
        warm = {TORCH: [], "no packages": []}
        for _ in range(runs(10)):
            warm[TORCH].append(run(agent, [TORCH], "FIRST"))
            warm["no packages"].append(run(agent, [], "FIRST"))
        report("Environments: warm, to first line", warm)
        one = megabytes(agent.state / "cache")
        for number in range(9):
            build_wheel(agent.wheels, f"added{number}")
            run(agent, [TORCH, f"added{number}"], "FIRST")
        settle(agent)
        report(
            "Environments: the cache", {"one list with torch": [one], "ten": [megabytes(agent.state / "cache")]}, "MiB"
        )


def main():
    with workspace() as folder:
        for part in sys.argv[1:] or ("science", "torch"):
            {"science": science, "torch": torch}[part](folder)


if __name__ == "__main__":
    main()
