"""`make chaos`: many storms with every kind of fault, two at a time, each on a machine of its own. Needs root."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.chaos.storm import Storm
from tests.rigs.clearml import Clearml
from tests.rigs.clearml_server import StandIn
from tests.rigs.ordinary_user import ordinary_user
from tests.rigs.power import Power
from tests.rigs.wall_clock import WallClock
from tests.support.agent import Agent

FAULTS_IN_A_STORM = 30


@contextmanager
def full_storm(agent, server, seed):
    """Yield a storm that has every rig. With an odd seed, the agent runs as an ordinary user."""
    with ExitStack() as stack:
        power = stack.enter_context(Power(agent))
        if seed % 2:
            stack.enter_context(ordinary_user(agent))
        yield Storm(agent, server, seed, power=power, clock=WallClock(agent), hostile=True)


def run_storm(seed, kills, cuts):
    """Run one storm, print its findings, and return its counts. Its folder is kept if a promise was broken."""
    root = Path(tempfile.mkdtemp(prefix=f"task-agent-chaos-{seed}-"))
    with Agent(root) as agent, closing(StandIn()) as server, full_storm(agent, Clearml(server), seed) as storm:
        try:
            broken = storm.rage(kills, cuts, damages=True)
        except Exception:
            broken = [traceback.format_exc()]
    lines = [f"seed {seed}: {len(storm.reports)} tasks; {storm.evidence.damage}", *broken]
    if broken:
        lines.append(f"the evidence is in {root}; power/0.img is its state folder")
    else:
        subprocess.run(["rm", "-rf", root], check=True)
    print("\n    ".join(lines), flush=True)
    return storm.done + Counter({"task": len(storm.reports), "storm": 1, "broken promise": len(broken)})


def shares(total, count):
    return [total // count + (number < total % count) for number in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--cuts", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0, help="of the first storm; the others count on from it")
    options = parser.parse_args()
    count, began = math.ceil((options.kills + options.cuts) / FAULTS_IN_A_STORM), time.monotonic()
    seeds = range(options.seed, options.seed + count)
    with ProcessPoolExecutor(2) as pool:
        totals = sum(pool.map(run_storm, seeds, shares(options.kills, count), shares(options.cuts, count)), Counter())
    print(f"{time.monotonic() - began:.0f} s:", ", ".join(f"{what}: {total}" for what, total in totals.most_common()))
    if totals["broken promise"]:
        sys.exit(1)
    print("every promise held")


if __name__ == "__main__":
    main()
