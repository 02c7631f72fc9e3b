"""Many tasks over overlapping GPU groups, while the agent's processes are killed and the server misbehaves.

`python -m tests.chaos.storm KILLS [SEED]`. The seed fixes the tasks and the order of kills, but not their timing.
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from task_agent.host.files import remove_tree
from tests.chaos.checker import Reported, broken_promises
from tests.rigs.clearml import ENDED, Clearml
from tests.rigs.clearml_server import StandIn
from tests.support.agent import Agent
from tests.support.waiting import wait_for

WITNESS = Path(__file__).with_name("witness.py").read_text()
SECRET = "CANARY123456"
VICTIMS = {
    "supervisor": "task-agent: supervisor",
    "dispatcher": "task-agent: dispatcher",
    "worker": "task-agent: worker",
    "shim": "shim.py",
}
QUEUES = {"single": ('["0", "1", "2"]', 1), "pair": ('["0,1", "1,2"]', 2), "remote": ('["0", "2"]', 1)}
BACKLOG = 6


class Storm:
    def __init__(self, agent, server=None, seed=0, backend="", gpus=True):
        """`backend` is more text for each queue file. Without `gpus`, the queues have three slots and no GPUs."""
        self.agent, self.server, self.random, self.gpus = agent, server, random.Random(seed), gpus
        self.folder = agent.root / "witness"
        for part in ("runs", "locks"):
            (self.folder / part).mkdir(parents=True)
        agent.configure(gpus=["0", "1", "2"])
        agent.write("witness.py", WITNESS)
        self.queues = [name for name in QUEUES if server or name != "remote"]
        for name in self.queues:
            text = f"gpu_groups = {QUEUES[name][0]}" if gpus else "slots = 3"
            text += f"\non_interrupt = requeue\nstop_grace = 100ms\nenvironment.CHAOS_TOKEN = {SECRET}\n{backend}"
            if name == "remote":
                server.serve(agent, f"{text}\nclearml.claim_timeout = 6s")
            else:
                agent.queue(name, text)
        self.plans, self.submitting, self.kills = {}, [], Counter()

    def submit(self, queue, **chosen):
        choose = self.random
        plan = {
            "name": f"t{len(self.plans) + len(self.submitting)}",
            "folder": str(self.folder),
            "gpus": QUEUES[queue][1] * self.gpus,
            "lines": choose.choice([1, 10, 40]),
            "pause_s": choose.choice([0, 0.005, 0.03]),
            "code": choose.choice([0, 0, 0, 3]),
            "daemonises": choose.random() < 0.2,
            **chosen,
        }
        if queue == "remote":
            self.plans[self.server.submit(f"PLAN = {plan!r}\n{WITNESS}")] = plan
        else:  # not waited for, so that kills fall on submits too
            client = self.agent.popen("submit", "-q", queue, "--env", f"PLAN={json.dumps(plan)}", "witness.py")
            self.submitting.append((client, plan))

    def submit_now(self, queue, **chosen):
        self.submit(queue, **chosen)
        self.collect(wait=True)
        return list(self.plans)[-1]

    def collect(self, wait=False):
        for client, plan in list(self.submitting):
            if wait or client.poll() is not None:
                id, errors = client.communicate()
                assert client.returncode == 0, errors
                self.submitting.remove((client, plan))
                self.plans[id.strip()] = plan

    def kill_one(self):
        kind = self.random.choices(list(VICTIMS), weights=[1, 3, 5, 2])[0]
        with suppress(psutil.Error):
            if found := self.agent.processes(VICTIMS[kind]):
                self.random.choice(found).kill()
                self.kills[kind] += 1
                if kind == "supervisor":  # as systemd would; a client may get there first
                    self.agent("daemon", "--detached", code=None)

    def rage(self, kills, at_least=0):
        self.agent("daemon", "--detached")
        if self.server:
            self.server.server.chaos(self.random.random(), 0.1)
        while self.kills.total() < kills or len(self.plans) < at_least:
            self.collect()
            begun = {path.name.split()[0] for path in (self.folder / "runs").iterdir()}
            # Not the server's: one whose claim is in doubt waits until a dispatcher has lived for claim_timeout.
            waiting = sum(len(id) < 32 and plan["name"] not in begun for id, plan in self.plans.items())
            for _ in range(min(2, BACKLOG - waiting - len(self.submitting))):
                self.submit(self.random.choice(self.queues))
            time.sleep(self.random.uniform(0, 0.9))  # when the next kill falls, not a wait for anything
            if self.kills.total() < kills:
                self.kill_one()
        if self.server:
            self.server.server.calm()
        self.collect(wait=True)
        return self.verdict()

    def verdict(self):
        local = [id for id in self.plans if len(id) < 32]
        self.agent("wait", *local, code=None)
        wait_for(self.settled, "every task to end and be reported", timeout_s=240)
        known = {task["id"]: task for task in self.agent.json("ls", "--all")}
        reports = []
        for id, plan in self.plans.items():
            state = known[id]["state"] if id in local else self.server.status(id)
            interrupted = known.get(id, {}).get("reason") == "interrupted"
            log = self.agent.log(id) if id in local else self.server.log(id)
            reports.append(Reported(plan, "interrupted" if interrupted and state != "completed" else state, log))
        broken = broken_promises(self.folder, reports, SECRET, self.kills["shim"])
        return broken + [f"process {each.pid} outlived its task" for each in self.agent.processes("python -u ")]

    def settled(self):
        def remote_ended():
            return all(self.server.status(id) in ENDED for id in self.plans if len(id) == 32)

        if not remote_ended():
            return False
        status = self.agent.json("status")
        busy = status["unreported"] or any(queue["running"] for queue in status["queues"])
        return not busy and remote_ended()


def main(kills, seed=0):
    root, began = Path(tempfile.mkdtemp(prefix="task-agent-chaos-")), time.monotonic()
    with Agent(root) as agent:
        storm = Storm(agent, Clearml(server := StandIn()), seed)
        broken = storm.rage(kills)
        server.close()
    runs = len(list((storm.folder / "runs").iterdir()))
    print(f"{time.monotonic() - began:.0f} s, {len(storm.plans)} tasks, {runs} runs, kills: {dict(storm.kills)}")
    print("\n".join(broken) or "every promise held")
    if broken:
        sys.exit(f"the evidence is in {root}")
    remove_tree(root)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
