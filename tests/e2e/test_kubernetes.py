"""The kubernetes backend on a real cluster, logged in with the packaged Role."""

import functools
import http.server
import json
import os
import sys
import threading
from pathlib import Path

import psutil
import pytest
import yaml

from tests.rigs.clearml import SDK, UPLOADS_AND_WAITS, Clearml, wheels
from tests.rigs.clearml_server import SECRET, StandIn
from tests.rigs.cluster import SAVES_SLOWLY
from tests.rigs.kubernetes import BUSYBOX_IMAGE, IMAGE, MANIFESTS, NAMESPACE, NODE_ADDRESS, Kubernetes
from tests.support.agent import COMMAND, Agent
from tests.support.netns import entered
from tests.support.released import check_upgrade_while_running
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("kubernetes")
SAVES_ON_TERM = """\
import os, signal, sys, time
def save(*_):
    open(os.environ["TASK_AGENT_OUTPUT_DIR"] + "/checkpoint", "w").write("saved")
    print("saving")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def cluster():
    with Kubernetes() as cluster:
        yield cluster


@pytest.fixture
def agent(tmp_path, cluster):
    with Agent(tmp_path, cluster.prefix) as agent:
        agent.env["KUBECONFIG"] = str(cluster.kubeconfig)
        del agent.env["PIP_NO_INDEX"], agent.env["PIP_FIND_LINKS"]
        agent.queue("default", queue_file())
        yield agent
    cluster.kubectl("delete", "jobs", "--all", "--wait=false")
    cluster.kubectl("delete", "pods", "--all", "--force")


def queue_file(text="", slots=8):
    return f'backend = kubernetes\nslots = {slots}\nkubernetes.image = "{IMAGE}"\n{text}\n'


def mounting(folder):
    """Queue settings that show a folder of this machine to the pods."""
    return f'kubernetes.arguments = ["--volume={folder}:{folder}"]\n'


def made_by(agent, cluster, kinds):
    return cluster.get(kinds, f"--selector=task-agent/agent={os.readlink(agent.state / 'internal/agent-id')}")


def pod_of(agent, cluster, task):
    [pod] = (pod for pod in made_by(agent, cluster, "pods") if pod["metadata"]["labels"]["task-agent/task"] == task)
    return pod


def evict(cluster, pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction"
    cluster.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))


def claim(cluster, name, folder):
    folder.mkdir()
    size = {"storage": "1Gi"}
    volume = {"capacity": size, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(folder)}}
    wanted = {"volumeName": name, "accessModes": ["ReadWriteMany"], "resources": {"requests": size}}
    cluster.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": wanted},
    )


def test_code_goes_in_files_come_back_and_secrets_stay_out_of_the_pod_spec(agent, gates, cluster):
    container = {
        "env": [{"name": "FROM_TEMPLATE", "value": "template"}, {"name": "BOTH", "value": "template"}],
        "securityContext": {"runAsUser": 12345, "readOnlyRootFilesystem": True},
    }
    template = agent.root / "pod.yaml"
    template.write_text(yaml.safe_dump({"kind": "Pod", "spec": {"containers": [container]}}))
    gates.folder.chmod(0o777)
    settings = f'gpus_per_task = 1\nkubernetes {{ template = "{template}", resources.limits.memory = 1Gi }}\n'
    agent.queue("default", queue_file(settings + f'kubernetes.arguments = ["-v", "{gates.folder}:/gates"]'))
    agent.write("data/in put.txt", "given")
    agent.write("-back\\tslash\n", "")
    agent.write(
        "train.sh",
        """echo "$FROM_TEMPLATE $BOTH $API_TOKEN $(id -u) $(cat data/in*)"
        [ -e ./-back?tslash? ] || exit 9
        echo again >/dev/stderr; printf '\\377 no newline'
        touch ~/.rc; mkdir -p runs/é; echo weights >runs/é/model.pt; ln -s runs/é latest; touch -d 2001-01-01 old
        echo 3 >"$TASK_AGENT_OUTPUT_DIR/epoch"
        until [ -e /gates/open ]; do sleep 0.1; done; exit 3""",
    )
    task = agent.submit("--env", "API_TOKEN=CANARY123456", "--env", "BOTH=task", "--", "sh", "train.sh")
    wait_for(lambda: "no newline" in agent("logs", task, errors="replace").stdout, "the live log")

    job, pod, secret = made_by(agent, cluster, "jobs,pods,secrets")
    assert "CANARY" not in json.dumps([job, pod])
    assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [job["metadata"]["uid"]]
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi", "nvidia.com/gpu": "1"}
    gates.release("open")

    ended = agent.wait(task)
    assert (ended["reason"], ended["exit_code"]) == ("exit-code", 3)
    assert agent("logs", task, text=False).stdout == b"template task ************ 12345 given\nagain\n\xff no newline"
    assert sorted(Path(file).name for file in ended["outputs"]) == ["epoch", "latest", "model.pt", "old"]
    assert Path(ended["workdir"], "latest/model.pt").read_text() == "weights\n"
    assert ended["history"][0]["facts"]["python"].startswith("3.11")
    wait_for(lambda: not made_by(agent, cluster, "jobs,pods,secrets"), "the Job and what it owns to go")


def test_files_beside_the_code_and_in_a_renamed_folder_come_back(agent):
    first = 'mkdir -p "$1/runs/latest"; echo weights >"$1/runs/latest/model"; exit 1'
    second = 'mv "$1/runs/latest" "$1/runs/best"; mkdir ../results; echo 1 >../results/score'
    agent.write("run.sh", f"if [ $TASK_AGENT_ATTEMPT = 1 ]; then {first}; else {second}; fi")
    ended = agent.wait(agent.submit("--retries", "1", "--", "sh", "-c", 'sh run.sh "$TASK_AGENT_OUTPUT_DIR"'))
    assert ended["state"] == "completed"
    assert Path(ended["output_dir"], "runs/best/model").read_text() == "weights\n"
    assert (Path(ended["workdir"]).parent / "results/score").read_text() == "1\n"


def test_a_killed_agent_adopts_its_pods_and_their_logs_have_no_gap(agent, gates, cluster):
    agent.queue("default", queue_file(mounting(gates.folder) + "kubernetes.template.terminationGracePeriodSeconds = 1"))
    lines = 2_000_000  # more than the kubelet keeps of a container's own log
    script = f'echo begun; until [ -e "$0/more" ]; do sleep 0.1; done; seq {lines}; echo ok >result; touch "$0/done"'
    ends_unseen = agent.submit("--", "sh", "-c", script, gates.folder)
    goes_on, evicted_unseen = gates.submit("goes-on"), gates.submit("evicted")
    for task in (ends_unseen, goes_on, evicted_unseen):
        agent.wait_for_output(task, "begun")

    agent.kill_all()
    gates.release("more")
    evict(cluster, pod := pod_of(agent, cluster, evicted_unseen))
    cluster.kubectl("delete", "pod", pod["metadata"]["name"], "--ignore-not-found")
    wait_for((gates.folder / "done").exists, "the task to end while no agent runs")
    agent("daemon", "--detached")

    ended = agent.wait(ends_unseen)
    assert ended["state"] == "completed"
    assert agent.log(ends_unseen).split() == ["begun", *map(str, range(1, lines + 1))]
    assert Path(ended["workdir"], "result").read_text() == "ok\n"
    assert agent.wait(evicted_unseen)["reason"] == "evicted"
    gates.release("goes-on", 7)
    assert agent.wait(goes_on)["exit_code"] == 7
    assert agent.log(goes_on) == "begun\nended\n"
    assert sorted(gates.order()) == ["evicted", "goes-on"]


def test_a_command_that_has_ended_keeps_its_result_when_a_stop_comes_too_late(agent, gates, cluster):
    agent.queue("default", queue_file(mounting(gates.folder)))
    task = gates.submit("in-time", "--timeout", "1h")
    wait_for(lambda: agent.show(task)["state"] == "running", "the command to start")
    agent.kill_all()
    gates.release("in-time")
    wait_for(lambda: "exitCode" in json.dumps(pod_of(agent, cluster, task)["status"]), "the command to end")
    progress = agent.state / f"tasks/.agent/attempts/{task}/1/progress.json"
    record = json.loads(progress.read_text())
    progress.write_text(json.dumps(record | {"started_at": record["started_at"] - 7200}))  # the agent was long away

    agent("daemon", "--detached")
    assert agent.wait(task)["state"] == "completed"


def test_a_job_whose_secret_was_refused_is_not_left_behind(agent, cluster):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"secrets": 0}}}
    cluster.apply(quota)
    try:
        cluster.kubectl("wait", "--for=jsonpath={.status.used.secrets}", "quota/q", "--timeout=90s")
        task = agent.submit("--", "true")
        wait_for(lambda: "exceeded quota" in agent.show(task)["waiting"], "the refusal")
    finally:
        cluster.kubectl("delete", "quota/q")
    assert agent.wait(task)["state"] == "completed"
    assert not made_by(agent, cluster, "jobs")


def test_each_way_of_being_stopped_has_its_reason_and_keeps_the_checkpoint(agent, cluster):
    agent.write("train.py", SAVES_ON_TERM)
    aborted, evicted, deleted = tasks = [agent.submit("train.py") for _ in range(3)]
    for task in tasks:
        agent.wait_for_output(task, "ready")
    agent("abort", aborted)
    evict(cluster, pod_of(agent, cluster, evicted))
    cluster.kubectl("delete", "pod", pod_of(agent, cluster, deleted)["metadata"]["name"], "--wait=false")

    for task, reason in zip(tasks, ("aborted", "evicted", "cancelled"), strict=True):
        ended = agent.wait(task)
        assert ended["reason"] == reason
        assert agent.log(task) == "ready\nsaving\n"
        assert Path(ended["output_dir"], "checkpoint").read_text() == "saved"


def test_a_scripts_child_gets_its_grace_and_a_pods_log_is_trimmed(agent, cluster):
    agent.queue("default", queue_file('max_log_size = "1M"'))
    agent.write("train.py", SAVES_SLOWLY)
    task = agent.submit("--", "sh", "-c", "seq 3000000; python train.py; exit 1")
    agent.wait_for_output(task, "ready")
    used_kib = ("exec", pod_of(agent, cluster, task)["metadata"]["name"], "--", "du", "-k", "/task-agent/task.log")
    wait_for(lambda: int(cluster.kubectl(*used_kib).split()[0]) < 2048, "the pod's log to be trimmed")
    agent("abort", task)
    assert agent.wait(task)["reason"] == "aborted"
    log = agent.log(task)
    assert log.startswith("1\n2\n") and log.endswith("3000000\nready\nsaved\n") and "\0" not in log


def test_each_failure_has_its_reason(agent):
    agent.queue("default", queue_file('kubernetes { pull_timeout = 0s, resources.limits.memory = "100Mi" }'))
    agent.queue("script", queue_file('kubernetes.setup_script = "echo preparing; false; echo unreachable"'))
    agent.queue("typo", queue_file("kubernetes.template.spec.nodeSelectr.gpu = a100"))
    agent.queue("stuck", queue_file('kubernetes.setup_script = "sleep 3600", setup_timeout = 3s'))
    hungry = agent.submit("--", "python", "-c", "print('growing'); b'x' * (1 << 30)")
    no_image = agent.submit("--image", "127.0.0.1:1/missing:1", "--", "true")
    no_python = agent.submit("--image", BUSYBOX_IMAGE, "--", "sh", "-c", "echo kept >file; no-such-program")
    no_data = agent.submit("--link", agent.write("data/x", "").parent.name, "--", "true")
    bad_script, typo, stuck = (agent.submit("--queue", queue, "--", "true") for queue in ("script", "typo", "stuck"))

    assert agent.wait(hungry)["reason"] == "out-of-memory"
    assert agent.log(hungry) == "growing\n"
    ended = agent.wait(no_image)
    assert ended["reason"] == "image-pull-failed" and "missing:1" in ended["message"]
    ended = agent.wait(no_python)
    assert (ended["exit_code"], [Path(file).name for file in ended["outputs"]]) == (127, ["file"])
    said = {no_data: "data is not in the pod", bad_script: "preparing", typo: "nodeSelectr", stuck: "setup_timeout"}
    for task, words in said.items():
        assert agent.wait(task)["reason"] == "setup-failed"
        log = agent("logs", task)
        assert words in log.stderr and "unreachable" not in log.stderr and not log.stdout


def test_waiting_pods_say_why_and_cost_no_process_and_no_call_each(agent, cluster):
    slots, before = 30, len(cluster.requests())
    agent.queue("default", queue_file("gpus_per_task = 3", slots=slots))
    agent.queue(
        "mount",
        queue_file(
            "kubernetes.template.spec.volumes = [{name: v, secret.secretName: lacking}]\n"
            "kubernetes.template.spec.containers = [{volumeMounts: [{name: v, mountPath: /v}]}]"
        ),
    )
    sweep = f"n={','.join(map(str, range(slots + 1)))}"
    tasks = agent.submit("--sweep", sweep, "--", "echo", "{n}").split()

    def explained():
        return sum("Insufficient nvidia.com/gpu" in task["waiting"] for task in agent.json("ls", "--queue", "default"))

    wait_for(lambda: explained() == slots, "each pod's reason")
    assert len(made_by(agent, cluster, "pods")) == slots
    [worker] = (psutil.Process(worker["pid"]) for worker in agent.json("status")["workers"] if worker["tasks"])
    wait_for(lambda: worker.num_threads() < slots * 2, "each attempt to need no thread but its own")
    assert not worker.children()
    agent("abort", *reversed(tasks))
    assert {agent.wait(task)["reason"] for task in (tasks[0], tasks[-1])} == {"aborted"}
    assert [call for call in cluster.requests()[before:] if call.endswith(" pods")] == ["list pods", "watch pods"]

    stuck = agent.submit("--queue", "mount", "--", "true")
    wait_for(lambda: 'secret "lacking" not found' in agent.show(stuck)["waiting"], "the reason that only an event has")
    evict(cluster, pod_of(agent, cluster, stuck))
    wait_for(lambda: agent.show(stuck)["attempts"] == 2, "a task that had not started to be queued again")


def test_a_private_index_and_volumes_for_environments_and_outputs(agent, cluster):
    build_wheel(agent.wheels / "private", "private", "2.0")
    with entered(cluster.network.path):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=agent.wheels)
        index = http.server.ThreadingHTTPServer((NODE_ADDRESS, 0), handler)
    threading.Thread(target=index.serve_forever).start()
    claim(cluster, "environments", agent.root / "environments")
    claim(cluster, "outputs", agent.root / "outputs")
    settings = f'packages.index_url = "http://{NODE_ADDRESS}:{index.server_port}/"\n'
    agent.queue("default", queue_file(settings + "kubernetes { cache_volume = environments, output_volume = outputs }"))
    agent.write("requirements.txt", "private==2.0\n")
    agent.write(
        "use.py", "import os, private\nopen(os.environ['TASK_AGENT_OUTPUT_DIR'] + '/v', 'w').write(private.VERSION)"
    )
    with index:
        try:
            agent("run", "use.py")
        finally:
            index.shutdown()

    task = agent.submit("use.py")
    ended = agent.wait(task)
    assert ended["state"] == "completed" and "reusing" in agent("logs", task).stderr
    assert ended["history"][0]["facts"]["packages"] == ["private==2.0"]
    assert [file.read_text() for file in agent.root.glob("outputs/*/*/v")] == ["2.0", "2.0"]


def test_clearml_tasks(agent, cluster):
    with entered(cluster.network.path):
        server = StandIn(address=NODE_ADDRESS)
    try:
        clearml = Clearml(server)
        links = wheels("sdk", SDK, "nbconvert", "ipython")
        offline = f'{mounting(links)}packages.find_links = ["{links}"], environment.PIP_NO_INDEX = "1"'
        clearml.serve(agent, queue_file(f"gpus_per_task = 2, {offline}"))
        source = (
            "import os\n"
            "print(os.environ['A'], os.environ['B'], os.environ['FROM_SCRIPT'], os.environ['CLEARML_TASK_ID'])\n"
            "print(open(os.environ['CLEARML_CONFIG_FILE']).read())\n"
        )
        container = {"image": IMAGE, "arguments": "-e A=1 --env B=2 --ipc=host"}
        first = clearml.submit(
            source + SAVES_ON_TERM, container=container | {"setup_shell_script": "export FROM_SCRIPT=3"}
        )
        agent("daemon", "--detached")
        clearml.wait_for_output(first, "ready")
        assert f"1 2 3 {first}" in clearml.log(first) and server.api_url in clearml.log(first)
        assert SECRET not in clearml.log(first) + json.dumps(cluster.get("jobs,pods"))

        refused = clearml.submit("", container={"image": IMAGE, "arguments": "--ulimit nofile=10"})
        second = clearml.submit("print('my turn')")
        wait_for(lambda: "Insufficient nvidia.com/gpu" in clearml.task(second).get("status_message", ""), "the reason")
        clearml.call("tasks.stop", task=first)
        assert [clearml.wait(task)["status"] for task in (first, second, refused)] == ["stopped", "completed", "failed"]
        clearml.wait_for_output(first, "saving")
        assert "my turn" in clearml.log(second) and "--ulimit" in clearml.log(refused)

        with_sdk = clearml.submit(UPLOADS_AND_WAITS, {"requirements": {"pip": SDK}})
        clearml.wait_for_output(with_sdk, "ready\n")
        clearml.call("tasks.stop", task=with_sdk)
        document = clearml.wait(with_sdk)
        assert (document["status"], document["execution"]["artifacts"][0]["key"]) == ("stopped", "result")
    finally:
        server.close()


def test_the_packaged_manifests_run_an_agent_that_outlives_its_pod(cluster, tmp_path):
    """There is no registry to build the agent's image from, so this machine's programs are mounted in its place."""
    queues, agent = yaml.safe_load_all((MANIFESTS / "agent.yaml").read_text())
    queues["data"]["default.conf"] += f'kubernetes.image = "{IMAGE}"\n{mounting(tmp_path)}'
    pod = agent["spec"]["template"]["spec"]
    pod["securityContext"] |= {"runAsUser": 0, "runAsNonRoot": False}  # whoever may read the checkout
    folders = {
        "TASK_AGENT_CONFIG_DIR": "/etc/task-agent",
        "TASK_AGENT_STATE_DIR": "/state/task-agent",
        "HOME": "/state",
    }
    variables = [{"name": name, "value": value} for name, value in folders.items()]
    pod["containers"][0] |= {"image": IMAGE, "command": [str(COMMAND), "daemon"], "env": variables}
    for number, path in enumerate({"/usr", sys.base_prefix, sys.prefix, str(MANIFESTS.parents[1])}):
        pod["volumes"].append({"name": f"host-{number}", "hostPath": {"path": path}})
        pod["containers"][0]["volumeMounts"].append({"name": f"host-{number}", "mountPath": path, "readOnly": True})
    claim(cluster, "state-task-agent-0", tmp_path / "state")
    cluster.apply(queues, agent)

    def command(*args):
        cluster.kubectl("wait", "--for=create", "pod/task-agent-0", "--timeout=90s")
        cluster.kubectl("wait", "--for=condition=Ready", "pod/task-agent-0", "--timeout=90s")
        wait_for(lambda: "serving" in cluster.kubectl("logs", "task-agent-0"), "the daemon")
        return cluster.kubectl("exec", "task-agent-0", "--", "env", "--chdir=/tmp", COMMAND, *args)

    try:
        script = 'echo begun; touch "$0/begun"; until [ -e "$0/open" ]; do sleep 0.1; done; echo ended'
        task = command("submit", "--", "sh", "-c", script, tmp_path)
        wait_for((tmp_path / "begun").exists, "the task to start")
        cluster.kubectl("delete", "pod", "task-agent-0")
        (tmp_path / "open").touch()
        command("wait", task)
        assert command("logs", task) == "begun\nended"
    finally:
        cluster.kubectl("delete", "statefulset", "task-agent", "--wait=false")


def test_a_pod_of_the_released_agent_is_adopted(agent):
    (shared := agent.root / "shared").mkdir()
    agent.queue("default", queue_file(mounting(shared)))
    check_upgrade_while_running(agent, shared / "gate")
