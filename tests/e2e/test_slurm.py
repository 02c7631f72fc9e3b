"""The slurm backend on a real controller and node."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

from task_agent.backend import Cause, ExitRecord
from task_agent_backends.slurm.status import FORGOTTEN, OUTPUT, JobFiles, status_of
from tests.rigs.clearml import SDK, UPLOADS_AND_WAITS, Clearml, wheels
from tests.rigs.clearml_server import SECRET, StandIn
from tests.rigs.cluster import SAVES_SLOWLY
from tests.rigs.slurm import Slurm
from tests.support.agent import Agent
from tests.support.netns import entered
from tests.support.released import check_upgrade_while_running
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("slurm")
# Exits with 0 when told to stop, which must never pass for success.
OBLIGING = ("--", "sh", "-c", "trap 'echo saving; exit 0' TERM; echo ready; while :; do sleep 0.1; done 2>/dev/null")


@pytest.fixture(scope="module")
def cluster():
    with Slurm() as cluster:
        yield cluster


@pytest.fixture
def agent(tmp_path, cluster):
    with Agent(tmp_path / "100% mine", cluster.prefix) as agent:
        agent.env.update(cluster.env)
        agent.queue("default", queue_file())
        yield agent
    cluster.run("scancel", "--user=root")


def queue_file(text="", slots=8):
    return f"backend = slurm\nslots = {slots}\nslurm.poll = 2s\n{text}\n"


def jobs_of(agent, cluster, task):
    name = f"-{os.readlink(agent.state / 'internal/agent-id')}-{task}.1-"
    return [row.split()[0] for row in cluster.jobs("%i %j") if name in row]


def keep_state_local(agent, cluster):
    agent.state = cluster.unshared / agent.root.parent.name[-20:]
    agent.env["TASK_AGENT_STATE_DIR"] = str(agent.state)


def test_a_task_gets_its_packages_and_resources_while_the_database_stays_local(agent, gates, cluster):
    keep_state_local(agent, cluster)
    agent.state.mkdir()
    (agent.root / "tasks").mkdir()
    (agent.state / "tasks").symlink_to(agent.root / "tasks")
    agent.env.update(TASK_AGENT_CACHE_DIR=str(agent.root / "cache"), HF_TOKEN="CANARY123456", SQUEUE_STATES="PD")
    wheels = f'packages.find_links = ["{agent.env.pop("PIP_FIND_LINKS")}"]'
    settings = 'partition = main, account = lab, time = 2h, memory = "200m", cpus = 2, arguments = ["--comment hello"]'
    agent.queue("default", queue_file(f"gpus_per_task = 2\nslurm {{ {settings} }}\n{wheels}"))
    build_wheel(agent.wheels, "tiny", "2.0")
    agent.write(
        "train.py",
        "import os, tiny\nprint(tiny.VERSION, os.environ['CUDA_VISIBLE_DEVICES'], os.environ['HF_TOKEN'])\n"
        f"os.system('cp -r {cluster.folder}/state state')\n"
        "raise SystemExit(3)",
    )
    agent("daemon", "--detached")
    assert "a compute node sees" in agent("doctor", code=None).stdout

    task = agent.submit("--package", "tiny", "train.py")
    ended = agent.wait(task)
    assert (ended["reason"], ended["exit_code"]) == ("exit-code", 3)
    assert agent.log(task) == "2.0 0,1 ************\n"
    stored = [file.read_bytes() for file in Path(ended["workdir"], "state").rglob("environment")]
    assert stored and not any(b"CANARY" in environment for environment in stored)
    [job] = jobs_of(agent, cluster, task)
    assert f"{job} main lab 2:00:00 200M 2 hello" in cluster.jobs("%i %P %a %l %m %c %k")


def test_folders_that_nodes_do_not_see_are_named(agent, cluster):
    keep_state_local(agent, cluster)
    assert f"does not see {agent.state}/tasks" in agent("doctor", code=1).stdout.replace("\n", " ")
    unseen, refused = agent.submit("--", "true"), agent.submit("--gpus", "3", "--", "true")
    for task, words in ((unseen, "does not seem to see"), (refused, "Slurm refused the job")):
        ended = agent.wait(task)
        assert ended["reason"] == "setup-failed" and words in ended["message"]


def test_each_ending_has_its_reason(agent, cluster):
    agent.queue("default", queue_file("slurm.time = 1h"))
    aborted, cancelled, timed_out, on_dead_node = tasks = [agent.submit(*OBLIGING) for _ in range(4)]
    preempted = agent.submit("--gpus", "2", *OBLIGING)
    for task in (*tasks, preempted):
        agent.wait_for_output(task, "ready")

    kept = {task: agent.root / f"kept-{task}" for task in (cancelled, preempted, timed_out)}
    for task, folder in kept.items():
        folder.mkdir()
        (folder / OUTPUT).hardlink_to(agent.state / f"tasks/.agent/attempts/{task}/1/backend" / OUTPUT)
    # Not `now`: Slurm refuses that if the second has passed by the time it looks.
    cluster.run("scontrol", "update", f"job={jobs_of(agent, cluster, timed_out)[0]}", "EndTime=now+2seconds")
    agent("abort", aborted)
    cluster.run("scancel", *jobs_of(agent, cluster, cancelled))
    cluster.run("sbatch", "--partition=urgent", "--gres=gpu:2", "--output=/dev/null", "--wrap=true")
    expected = {aborted: "aborted", cancelled: "cancelled", preempted: "preempted", timed_out: "timeout"}
    assert {task: agent.wait(task)["reason"] for task in expected} == expected
    assert {agent.log(task) for task in expected} == {"ready\nsaving\n"}
    # An agent that comes back after Slurm has forgotten these jobs has only the node's last words to go by.
    for task, folder in kept.items():
        assert status_of(JobFiles(True, ExitRecord(0, Cause.OUTSIDE)), FORGOTTEN, folder).reason == expected[task]

    cluster.run("scontrol", "update", "node=n1", "state=down", "reason=test")
    try:
        assert agent.wait(on_dead_node)["reason"] == "node-failed"
    finally:
        cluster.run("scontrol", "update", "node=n1", "state=resume")


def test_a_step_and_a_scripts_child_get_their_grace(agent):
    agent.write("train.py", SAVES_SLOWLY)
    scripts = ("exec srun python train.py", "srun python train.py; exit 1", "python train.py; exit 1")
    tasks = [agent.submit("--", "sh", "-c", script) for script in scripts]
    for task in tasks:
        agent.wait_for_output(task, "ready")
    agent("abort", *tasks)
    assert [(agent.wait(task)["reason"], "saved" in agent.log(task)) for task in tasks] == [("aborted", True)] * 3


@pytest.mark.parametrize("fate", ["heard", "late"])
def test_a_death_during_sbatch_runs_the_task_once(agent, gates, cluster, fate):
    """`late`: the request reaches the controller only after the new agent has given it up."""
    sbatch = shutil.which("sbatch")
    stand_in = agent.root / "bin/sbatch"
    stand_in.parent.mkdir()
    first_call = {"heard": f'{sbatch} "$@" >/dev/null', "late": 'printf "%q " "$@" >"$0.request"'}[fate]
    stand_in.write_text(
        f'#!/bin/bash\n[ -e "$0.called" ] && exec {sbatch} "$@"\n{first_call}\n'
        f'touch "$0.called"\nexec env TASK_AGENT_STATE_DIR="{agent.state}" sh -c \'touch "$0.hangs"; sleep 600\' "$0"\n'
    )
    stand_in.chmod(0o755)
    agent.env["PATH"] = f"{stand_in.parent}:{agent.env['PATH']}"
    task = gates.submit("once")
    wait_for(stand_in.with_suffix(".hangs").exists, "sbatch to be called")
    agent.kill_all()

    agent("daemon", "--detached")
    agent.wait_for_output(task, "begun")
    if fate == "late":
        stray = cluster.run("bash", "-c", f"{sbatch} {stand_in.with_suffix('.request').read_text()}")
        wait_for(lambda: f"{stray} FAILED" in cluster.jobs("%i %T"), "the stray job to give up")
    agent.kill_all()
    gates.release("once", 5)
    agent("daemon", "--detached")
    assert agent.wait(task)["exit_code"] == 5
    assert (gates.order(), agent.log(task)) == (["once"], "begun\nended\n")
    assert len(jobs_of(agent, cluster, task)) == {"heard": 1, "late": 2}[fate]


def test_a_task_waits_out_a_submit_limit_and_its_refused_tries_cost_no_other_call(agent):
    """The rig has no accounting, and so no limits: a stand-in gives sbatch's refusal three times."""
    calls = agent.root / "calls"
    refusal = f'[ $(grep -c sbatch "{calls}") -gt 3 ] || {{ echo QOSMaxSubmitJobPerUserLimit >&2; exit 1; }}'
    (agent.root / "bin").mkdir()
    for name, first in (("sbatch", refusal), ("squeue", ""), ("scancel", "")):
        stand_in = agent.root / "bin" / name
        stand_in.write_text(f'#!/bin/sh\necho {name} >>"{calls}"\n{first}\nexec {shutil.which(name)} "$@"\n')
        stand_in.chmod(0o755)
    agent.env["PATH"] = f"{agent.root}/bin:{agent.env['PATH']}"
    agent("run", "--", "true")
    made = calls.read_text().split()
    assert made.count("sbatch") == 4 and "scancel" not in made


def test_waiting_jobs_say_why_and_share_one_query(agent, cluster):
    slots = 40
    agent.queue("default", queue_file('slurm { arguments = "--hold", poll = 10s }', slots))
    before = cluster.status_queries()
    tasks = agent.submit("--sweep", f"n={','.join(map(str, range(slots)))}", "--", "echo", "{n}").split()
    wait_for(lambda: sum("JobHeld" in task["waiting"] for task in agent.json("ls")) == slots, "each job's reason")
    assert cluster.status_queries() - before < slots / 2
    [worker] = (psutil.Process(worker["pid"]) for worker in agent.json("status")["workers"] if worker["tasks"])
    wait_for(lambda: worker.num_threads() < slots * 1.5, "each attempt to need no thread but its own")

    agent("abort", *tasks)
    agent("wait", *tasks, code=1)
    assert cluster.jobs(states="pending") == []


def test_queues_of_one_partition_share_slots_by_priority(agent, gates):
    agent.queue("default", queue_file(slots=1))
    agent.queue("urgent", queue_file("priority = 1", slots=1))
    gates.submit("first")
    gates.wait_started("first")
    tasks = gates.submit("ordinary"), gates.submit("urgent", "--queue", "urgent")
    for name in ("ordinary", "urgent", "first"):
        gates.release(name)
    agent("wait", *tasks)
    assert gates.order() == ["first", "urgent", "ordinary"]


def test_clearml_tasks(agent, cluster):
    agent.env["PIP_FIND_LINKS"] = str(wheels("sdk", SDK, "nbconvert", "ipython"))
    with entered(cluster.network.path):
        server = StandIn()
        try:
            clearml = Clearml(server)
            clearml.serve(agent, queue_file("gpus_per_task = 2"))
            source = "import os\nprint(open(os.environ['CLEARML_CONFIG_FILE']).read())\n"
            first = clearml.submit(source + UPLOADS_AND_WAITS, {"requirements": {"pip": SDK}})
            agent("daemon", "--detached")
            clearml.wait_for_output(first, "ready\n")
            assert server.api_url in clearml.log(first) and SECRET not in clearml.log(first)
            second = clearml.submit("print('my turn')")
            wait_for(lambda: "Resources" in clearml.task(second).get("status_message", ""), "the reason")
            clearml.call("tasks.stop", task=first)
            assert [clearml.wait(task)["status"] for task in (first, second)] == ["stopped", "completed"]
            assert "my turn" in clearml.log(second)
            assert clearml.task(first)["execution"]["artifacts"][0]["key"] == "result"
        finally:
            server.close()


def test_a_jobs_patch_stays_its_own_and_a_waiting_job_does_not_run_on_a_changed_environment(agent, cluster):
    agent.env["PIP_FIND_LINKS"] = build_wheel(agent.wheels, "toy").parent.as_uri()
    agent.write("requirements.txt", "toy")
    agent.write("show.py", "import toy; print(toy.VERSION)")
    agent.write("patch.py", "import toy; open(toy.__file__, 'a').write('VERSION = 666')")
    agent.queue("bare", queue_file("packages.private_view = never"))
    agent.queue("held", queue_file('slurm.arguments = ["--hold"]'))
    assert agent("run", "--", "sh", "-c", "python patch.py; python show.py").stdout == "666\n"
    later = agent("run", "show.py")
    assert (later.stdout, "reusing the environment" in later.stderr) == ("1.0\n", True)

    waiting = agent.submit("--queue=held", "show.py")
    [job] = wait_for(lambda: jobs_of(agent, cluster, waiting), "the job to be submitted")
    agent("run", "--queue=bare", "patch.py")
    cluster.run("scontrol", "release", job)
    assert agent.wait(waiting)["state"] == "failed"
    assert "was changed while this job waited" in agent.log(waiting)


def test_a_job_of_the_released_agent_is_adopted(agent):
    check_upgrade_while_running(agent, agent.root / "gate")
