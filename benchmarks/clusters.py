"""What the agent adds to the work of Slurm and of Kubernetes: an empty job, 200 at once, a loud one, a large one."""

import json
import os
import sys
import time

import psutil

from benchmarks.harness import make_repository, report, runs, timed, workspace
from tests.rigs.kubernetes import IMAGE, NAMESPACE, Kubernetes
from tests.rigs.slurm import Slurm
from tests.support.agent import Agent
from tests.support.waiting import wait_for

ATTEMPTS = int(os.environ.get("BENCH_ATTEMPTS", 200))
FILES = int(os.environ.get("BENCH_FILES", 50_000))
LOUD = "yes $(printf %099d 0) | head -c 500000000"
WINDOW_S = 15  # one period of slurm.poll


class OnSlurm(Slurm):
    title, baseline = "Slurm", "sbatch, until its job leaves a file"  # `sbatch --wait` looks only every 2 s

    def connect(self, agent):
        agent.env.update(self.env)
        return "backend = slurm\n"

    def empty_job(self, first=":"):
        file = self.folder / "ran"
        self.run("sbatch", f"--output={self.folder}/output", f"--wrap={first}; touch {file}")
        while not file.exists():
            time.sleep(0.005)
        file.unlink()

    def hand_over(self, count):
        submit = "sbatch --gres=gpu:1 --output=/dev/null --wrap='sleep 3600'"
        self.run("sh", "-ec", f"for _ in $(seq {count}); do {submit}; done")
        wait_for(lambda: "None" not in self.jobs("%r", states="pending"), "Slurm's reasons")

    def time_loud(self):
        return timed(lambda: self.empty_job(LOUD))

    def clear(self):
        self.run("scancel", "--user=root")
        wait_for(lambda: not self.jobs(states="pending,running,completing"), "the jobs to end")

    def calls(self):
        return self.status_queries()


class OnKubernetes(Kubernetes):
    title, baseline = "Kubernetes", "kubectl create, then wait"

    def connect(self, agent):
        agent.env["KUBECONFIG"] = str(self.kubeconfig)
        return f'backend = kubernetes\nkubernetes.image = "{IMAGE}"\n'

    def create(self, count, **container):
        pod = {"restartPolicy": "Never", "containers": [{"name": "plain", "image": IMAGE, **container}]}
        job = {"metadata": {"generateName": "plain-", "namespace": NAMESPACE}, "spec": {"template": {"spec": pod}}}
        manifest = json.dumps({"apiVersion": "batch/v1", "kind": "Job", **job})
        return self.kubectl("create", "--filename=-", "--output=name", stdin=manifest * count)

    def empty_job(self):
        self.kubectl("wait", "--for=condition=Complete", self.create(1, command=["true"]))

    def hand_over(self, count):
        self.create(count, command=["sleep", "3600"], resources={"limits": {"nvidia.com/gpu": 1}})
        judged = ("get", "pods", "--output=jsonpath={.items[*].status.conditions[0].type}")
        wait_for(lambda: len(self.kubectl(*judged).split()) == count, "the scheduler's reasons", timeout_s=600)

    def time_loud(self):
        """In a pod that is running already."""
        job = self.create(1, command=["sleep", "3600"])
        self.kubectl("wait", "--for=jsonpath={.status.ready}=1", job)
        command = [self.tools / "kubectl", "--namespace", NAMESPACE, "exec", job, "--", "sh", "-c", LOUD]
        return timed(lambda: self.run("sh", "-c", 'exec "$@" >"$0"', self.folder / "loud", *command))

    def clear(self):
        self.kubectl("delete", "--raw", f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs?propagationPolicy=Background")
        self.kubectl("delete", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods?gracePeriodSeconds=0")
        wait_for(lambda: not self.kubectl("get", "pods,secrets", "--output=name"), "the pods to go", timeout_s=600)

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


def hand_over(agent, count):
    """Each attempt wants a GPU and the rig has two, so the rest are pending."""

    def settled():
        tasks = agent.json("ls", "--state", "queued", "--state", "preparing")
        return all("pending: " in task["waiting"] for task in tasks)

    sweep = f"n={','.join(map(str, range(count)))}"
    tasks = agent.submit("--gpus", "1", "--sweep", sweep, "--", "sh", "-c", "sleep 3600", "{n}").split()
    wait_for(settled, "all to run or have a reason to wait", timeout_s=600)
    return tasks


def abort_all(cluster, agent, tasks):
    agent("abort", *reversed(tasks))
    agent("wait", *tasks, code=1)
    cluster.clear()
    tasks.clear()


def handing_over(cluster, agent):
    tasks, samples = [], {"task-agent submit --sweep": [], "the cluster's own client": []}
    ours, own = samples.values()
    cluster.clear()
    while len(ours) < runs(3) and max(ours, default=0) < 20:
        own.append(timed(lambda: cluster.hand_over(ATTEMPTS)))
        cluster.clear()
        ours.append(timed(lambda: tasks.extend(hand_over(agent, ATTEMPTS))))
        abort_all(cluster, agent, tasks)
    report(f"{cluster.title}: {ATTEMPTS} jobs, until each runs or has a reason to wait", samples)


def many_attempts(cluster, agent):
    print(f"\n{cluster.title}: what attempts at once cost the worker, over {WINDOW_S} s")
    print(f"  {'attempts':>8}{'calls':>7}{'threads':>9}{'children':>10}{'CPU':>8}{'memory':>10}")
    tasks = []
    for count in (ATTEMPTS // 10, ATTEMPTS):
        tasks += hand_over(agent, count - len(tasks))
        [worker] = (psutil.Process(worker["pid"]) for worker in agent.json("status")["workers"] if worker["tasks"])
        before = cluster.calls()
        cpu = worker.cpu_percent(WINDOW_S)
        costs = f"{cluster.calls() - before:7}{worker.num_threads():9}{len(worker.children()):10}{cpu:7.1f}%"
        print(f"  {count:8}{costs}{worker.memory_full_info().pss / 2**20:6.0f} MiB", flush=True)
    abort_all(cluster, agent, tasks)


def large_work(cluster, agent):
    def run(*command):
        began = time.perf_counter()
        agent("wait", task := agent.submit("--", *command))
        took_s = time.perf_counter() - began
        agent("rm", task)
        return took_s

    pairs = [(run("sh", "-c", LOUD), cluster.time_loud()) for _ in range(runs(3))]
    samples = dict(zip(("submit, then wait", "the cluster's own client"), zip(*pairs, strict=True), strict=True))
    report(f"{cluster.title}: a task that prints 500 MB, until its log is whole", samples)
    make_repository(agent.project, FILES, file_bytes=1000)
    (agent.project / "requirements.txt").unlink()
    run("test", "-e", "train.py")
    large = [run("test", "-e", "train.py") for _ in range(runs(3))]
    report(f"{cluster.title}: an empty task with {FILES:,} files, warm", {"submit, then wait": large})


def main():
    """Name `slurm` or `kubernetes` to run only that."""
    for kind in (OnSlurm, OnKubernetes):
        if kind.title.lower() in sys.argv[1:] or not sys.argv[1:]:
            with kind() as cluster, workspace() as folder, Agent(folder, cluster.prefix) as agent:
                agent.queue("default", f"{cluster.connect(agent)}slots = {ATTEMPTS}\n")
                for benchmark in (empty_job, handing_over, many_attempts, large_work):
                    benchmark(cluster, agent)


if __name__ == "__main__":
    main()
