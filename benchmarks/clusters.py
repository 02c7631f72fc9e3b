"""What the agent adds to an empty job on Slurm and on Kubernetes, and what 200 attempts at once cost it."""

import json
import os
import sys
import time

import psutil

from benchmarks.harness import report, runs, timed, workspace
from tests.rigs.kubernetes import IMAGE, NAMESPACE, Kubernetes
from tests.rigs.slurm import Slurm
from tests.support.agent import Agent
from tests.support.waiting import wait_for

ATTEMPTS = int(os.environ.get("BENCH_ATTEMPTS", 200))
WINDOW_S = 15  # one period of slurm.poll


class OnSlurm(Slurm):
    title, baseline = "Slurm", "sbatch, until its job leaves a file"  # `sbatch --wait` looks only every 2 s

    def connect(self, agent):
        agent.env.update(self.env)
        return "backend = slurm\n"

    def empty_job(self):
        file = self.folder / "ran"
        self.run("sbatch", "--output=/dev/null", f"--wrap=touch {file}")
        while not file.exists():
            time.sleep(0.005)
        file.unlink()

    def calls(self):
        return self.status_queries()


class OnKubernetes(Kubernetes):
    title, baseline = "Kubernetes", "kubectl create, then wait"

    def connect(self, agent):
        agent.env["KUBECONFIG"] = str(self.kubeconfig)
        return f'backend = kubernetes\nkubernetes.image = "{IMAGE}"\n'

    def empty_job(self):
        pod = {"restartPolicy": "Never", "containers": [{"name": "empty", "image": IMAGE, "command": ["true"]}]}
        job = {"metadata": {"generateName": "empty-", "namespace": NAMESPACE}, "spec": {"template": {"spec": pod}}}
        manifest = json.dumps({"apiVersion": "batch/v1", "kind": "Job", **job})
        name = self.kubectl("create", "--filename=-", "--output=name", stdin=manifest)
        self.kubectl("wait", "--for=condition=Complete", name)

    def calls(self):
        return len(self.requests())


def empty_job(cluster, agent):
    def ours():
        agent("run", "--", "true")

    ours()
    cluster.empty_job()
    pairs = [(timed(ours), timed(cluster.empty_job)) for _ in range(runs(5))]
    samples = dict(zip(("task-agent run -- true", cluster.baseline), zip(*pairs, strict=True), strict=True))
    report(f"{cluster.title}: an empty job, from submit to its end", samples)


def many_attempts(cluster, agent):
    """The rig has two GPUs, so two attempts run and the rest are pending."""
    print(f"\n{cluster.title}: attempts at once, each wanting a GPU, over {WINDOW_S} s")
    print(f"  {'attempts':>8}{'handed over in':>16}{'calls':>7}{'threads':>9}{'children':>10}{'CPU':>8}{'memory':>10}")
    tasks = []

    def settled():
        return all(task["state"] == "running" or "pending: " in task["waiting"] for task in agent.json("ls", *active))

    active = ("--state", "queued", "--state", "preparing", "--state", "running")
    for count in (ATTEMPTS // 10, ATTEMPTS):
        began = time.perf_counter()
        sweep = f"n={','.join(map(str, range(count - len(tasks))))}"
        tasks += agent.submit("--gpus", "1", "--sweep", sweep, "--", "sh", "-c", "sleep 3600", "{n}").split()
        wait_for(settled, "all to run or have a reason to wait", timeout_s=600)
        took_s = time.perf_counter() - began
        [worker] = (psutil.Process(worker["pid"]) for worker in agent.json("status")["workers"] if worker["tasks"])
        before = cluster.calls()
        cpu = worker.cpu_percent(WINDOW_S)
        costs = f"{cluster.calls() - before:7}{worker.num_threads():9}{len(worker.children()):10}{cpu:7.1f}%"
        print(f"  {count:8}{took_s:14.1f} s{costs}{worker.memory_full_info().pss / 2**20:6.0f} MiB", flush=True)


def main():
    """Name `slurm` or `kubernetes` to run only that."""
    for kind in (OnSlurm, OnKubernetes):
        if kind.title.lower() in sys.argv[1:] or not sys.argv[1:]:
            with kind() as cluster, workspace() as folder, Agent(folder, cluster.prefix) as agent:
                agent.queue("default", f"{cluster.connect(agent)}slots = {ATTEMPTS}\n")
                empty_job(cluster, agent)
                many_attempts(cluster, agent)
                agent.kill_all()
                (agent.state / "daemon.log").unlink()  # or it would be printed


if __name__ == "__main__":
    main()
