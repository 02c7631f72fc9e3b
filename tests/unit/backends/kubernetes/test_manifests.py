import codecs

import msgspec
import pytest
import yaml

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.model.errors import InvalidConfig, InvalidSpec
from task_agent.model.logs import Part
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths
from task_agent_backends.images.arguments import parse
from task_agent_backends.kubernetes.manifests import SIDECAR, job_manifest, job_name
from task_agent_backends.kubernetes.options import KubernetesOptions
from task_agent_backends.kubernetes.template import read_template

POD = {
    "nodeSelector": {"gpu": "a100"},
    "containers": [{"env": [{"name": "A", "value": "é"}], "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
    "volumes": [{"name": "data", "nfs": {"server": "files", "path": "/data"}}],
}


@pytest.fixture
def folder(tmp_path):
    folder = AttemptFolder(tmp_path / "tasks/.agent/attempts/7/1", tmp_path / "tasks/7/1")
    folder.create()
    return folder


@pytest.fixture
def pod(tmp_path, folder):
    def make(template=None, arguments="", gpus=None, per_task=0, **section):
        spec = TaskSpec("test", Command("program", ("true",)), gpus=gpus)
        setup = Setup(Paths(tmp_path, tmp_path, tmp_path), folder, {})
        queue = QueueSettings(name="a queue!", gpus_per_task=per_task)
        job = Job("7.1", spec, queue, (), folder, folder.code, folder.code, {}, setup, nonce="same")
        options = msgspec.convert(section, KubernetesOptions)
        manifest = job_manifest(job, "agent", options, read_template(template or {}), "image:1", parse(arguments))
        return manifest["spec"]["template"]["spec"]

    return make


def named(items, name):
    [item] = (item for item in items if item["name"] == name)
    return item


def mounted_at(spec, path):
    [mount] = (mount for mount in spec["containers"][0]["volumeMounts"] if mount["mountPath"] == path)
    return {key: value for key, value in named(spec["volumes"], mount["name"]).items() if key != "name"}


@pytest.mark.parametrize(
    "written",
    [
        {"spec": POD},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ignored", "labels": None}, "spec": POD},
        {"kind": "PodTemplate", "template": {"spec": POD}},
        {"kind": "Job", "spec": {"backoffLimit": 6, "template": {"spec": POD | {"restartPolicy": "OnFailure"}}}},
    ],
)
def test_every_form_of_template_gives_the_same_pod(pod, written):
    assert pod(written) == pod(POD)
    assert pod(written)["nodeSelector"] == {"gpu": "a100"}
    assert mounted_at(pod(written), "/data") == {"nfs": {"server": "files", "path": "/data"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_people_save_it(pod, tmp_path, encoding):
    text = f"---\n# ours\n{yaml.safe_dump(POD, allow_unicode=True)}---\n".replace("\n", "\r\n")
    (file := tmp_path / "pod é.yaml").write_bytes(codecs.encode(text, encoding))
    assert pod(str(file)) == pod(POD)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [", "cannot be read"),
        ("", "no Pod or Job"),
        ("- 1", "no Pod or Job"),
        ("kind: Deployment", "no Pod or Job"),
        ("containers: {name: task}", "no Pod or Job"),
        ("containers: [{env: {A: b}}]", "no Pod or Job"),
        ("kind: Pod\n---\nkind: Service", "several objects"),
        ("hostPID: true", "hostPID"),
    ],
)
def test_a_wrong_template_is_named(tmp_path, text, words):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(InvalidConfig, match=words):
        read_template(str(tmp_path / "pod.yaml"))


@pytest.mark.parametrize(("names", "chosen"), [(["main", "proxy"], 0), (["proxy", "task"], 1), (["task2", None], 1)])
def test_the_tasks_container_is_found_and_the_others_stay(pod, names, chosen):
    containers = [{"name": name, "image": "own", "command": ["own"], "workingDir": f"/{name}"} for name in names]
    task, _, other = pod({"containers": containers})["containers"]
    assert (task["workingDir"], task["image"], task["args"]) == (f"/{names[chosen]}", "image:1", ["task"])
    assert other == containers[1 - chosen]


def test_the_template_may_change_the_sidecar_and_the_defaults(pod):
    shared_memory = {"name": "mine", "mountPath": "/dev/shm"}
    containers = [{"name": SIDECAR, "resources": {"limits": {"memory": "1Gi"}}}, {"volumeMounts": [shared_memory]}]
    spec = pod({"containers": containers, "volumes": [{"name": "mine", "emptyDir": {"sizeLimit": "2Gi"}}]})
    assert named(spec["containers"], SIDECAR)["resources"]["limits"] == {"cpu": "1", "memory": "1Gi"}
    assert mounted_at(spec, "/dev/shm") == {"emptyDir": {"sizeLimit": "2Gi"}}
    assert spec["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("gpus", "per_task", "in_template", "expected"),
    [(None, 0, None, None), (None, 2, 1, 2), (4, 2, None, 4), (None, 0, 1, 1), (0, 2, 1, None)],
)
def test_gpus(pod, gpus, per_task, in_template, expected):
    amounts = {"nvidia.com/gpu": in_template} if in_template else {}
    template = {"containers": [{"resources": {"limits": amounts, "requests": amounts}}]}
    task, sidecar = pod(template, gpus=gpus, per_task=per_task)["containers"]
    assert task["resources"]["limits"].get("nvidia.com/gpu") == expected
    assert task["resources"]["requests"].get("nvidia.com/gpu", expected) == expected
    hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert hidden in sidecar["env"] and (hidden in task.get("env", ())) == (expected is None)


def test_arguments_carry_over_unless_the_queue_sets_the_same(pod, folder):
    arguments = "--memory 64g --cpus 1.5 --shm-size 1g -u 5:6 -v /mnt:/in:ro -v models:/models --tmpfs /t:size=8m --rm"
    spec = pod(arguments=arguments, resources={"limits": {"memory": "8Gi"}})
    task = spec["containers"][0]
    assert task["resources"]["limits"] == {"memory": "8Gi", "cpu": "1500m"}
    assert folder.log(Part.SETUP).read_text() == "task-agent: --memory is not used: the queue sets it\n"
    assert task["securityContext"] == spec["containers"][1]["securityContext"] == {"runAsUser": 5, "runAsGroup": 6}
    assert [mounted_at(spec, path) for path in ("/dev/shm", "/in", "/models", "/t")] == [
        {"emptyDir": {"medium": "Memory", "sizeLimit": str(1 << 30)}},
        {"hostPath": {"path": "/mnt"}},
        {"persistentVolumeClaim": {"claimName": "models"}},
        {"emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}},
    ]


@pytest.mark.parametrize("argument", ["--network=host", "--ulimit=nofile=1", "--user=alice", "--publish=80:80"])
def test_an_argument_with_no_meaning_is_refused_by_name(pod, argument):
    with pytest.raises(InvalidSpec, match=f"{argument} has no meaning in a pod"):
        pod(arguments=argument)


def test_job_names_fit_and_differ():
    names = {job_name(agent, f"{task}{'x' * 63}.12") for agent in "ab" for task in "Aa"}
    assert len(names) == 4 and all(len(name) <= 57 and name.islower() for name in names)
