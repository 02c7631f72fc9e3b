"""clearml-agent's flags, from the words typed to the queues that they stand for."""

import os
import shlex
import socket

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_agent.clearml.commands.flags import daemon_flags
from task_agent.clearml.commands.parsing import CompatCommand, normalise
from task_agent.clearml.commands.queues import make_queues, read_command_line
from task_agent.config.hocon import format_hocon, parse_hocon
from task_agent.model.errors import TaskAgentError
from task_agent.node.paths import Paths

HOST = socket.gethostname()


@click.command(cls=CompatCommand)
@daemon_flags
def daemon(**flags):
    return flags


@pytest.fixture
def read(tmp_path, monkeypatch):
    (tmp_path / "agent.conf").write_text('gpus.devices = ["0", "1", "2", "3"]\ndefaults.stop_grace = 5s')
    (tmp_path / "clearml.conf").write_text(
        'api { host: "http://s.test", credentials { access_key: a, secret_key: b } }\n'
        'agent { git_user: file, uptime: ["1-2 MON"], default_docker { image: file, arguments: ["--ipc=host"] } }'
    )
    paths = Paths(tmp_path, tmp_path, tmp_path)

    def read(text, **variables):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), **variables})
        line = read_command_line(daemon.main(normalise(shlex.split(text))[1:], standalone_mode=False), paths)
        return line, make_queues(line, line.queue_keys("cpu:0"), paths)

    return read


@pytest.mark.parametrize(
    ("flags", "variables", "groups", "worker"),
    [
        ("--gpus 0,1", {}, ("0,1",), f"{HOST}:gpu0,1"),
        ("--gpu=1-3", {}, ("1,2,3",), f"{HOST}:gpu1,2,3"),
        ("--gpus 0:1", {"CLEARML_WORKER_NAME": "box"}, ("0:1",), "box:gpu0:1"),
        ("", {"CLEARML_WORKER_ID": "mine"}, ("0,1,2,3",), "mine"),
        ("", {"CUDA_VISIBLE_DEVICES": "2"}, ("2",), f"{HOST}:gpu2"),
        ("--gpus all", {"CUDA_VISIBLE_DEVICES": "2"}, ("0,1,2,3",), f"{HOST}:gpu0,1,2,3"),
        ("--docker", {"NVIDIA_VISIBLE_DEVICES": "3"}, ("3",), f"{HOST}:gpu3"),
        ("--gpus 7", {"KUBERNETES_SERVICE_HOST": "pod"}, ("0,1,2,3",), f"{HOST}:gpu0,1,2,3"),
        ("--cpu-only", {}, (), f"{HOST}:cpu:0"),
        ("--services-mode", {}, (), f"{HOST}:cpu:0"),
    ],
)
def test_gpus_and_worker_ids(read, flags, variables, groups, worker):
    line, (queue,) = read(f"daemon --queue a {flags}", **variables)
    assert (queue.gpu_groups, line.worker_id()) == (groups, worker)


def test_earlier_queues_come_first_unless_they_take_turns(read):
    _, queues = read("daemon --queue a 'b c' --create-q --queue d")
    assert [(queue.name, queue.priority, queue.stop_grace_s) for queue in queues] == [
        ("a", 0, 5),
        ("b c", -1, 5),
        ("d", -2, 5),
    ]
    assert all(queue.sections["clearml"]["create_queue"] for queue in queues)
    assert [queue.priority for queue in read("daemon --queue a b --order-fairness")[1]] == [0, 0]
    assert read("daemon --cpu-only")[1][0].sections["clearml"]["default_queue"]


def test_dynamic_gpus_and_services(read):
    _, queues = read("daemon --dynamic-gpus --gpus 1-3 --queue big=2 any=1-8 plain")
    shares = [(queue.name, queue.gpus_per_task, queue.max_gpus_per_task) for queue in queues]
    assert shares == [("big", 2, 0), ("any", 1, 3), ("plain", 1, 0)]
    assert {queue.gpu_pool for queue in queues} == {("1", "2", "3")}
    (queue,) = read("daemon --services-mode 3 --queue a=b")[1]
    assert (queue.name, queue.slots, queue.sections["clearml"]["services"]) == ("a=b", 3, True)


@pytest.mark.parametrize(
    ("flags", "image", "arguments"),
    [
        ("--docker", "file", ["--ipc=host"]),
        ("--docker ''", "file", ["--ipc=host"]),
        ("--docker ubuntu", "ubuntu", ["--ipc=host"]),
        ("--docker 'ubuntu -e \"A=b c\"'", "ubuntu", ["-e", "A=b c"]),
        ("--podman ubuntu --network=host -e 'A=b c'", "ubuntu", ["--network=host", "-e", "A=b c"]),
        ("--docker ubuntu '--network host'", "ubuntu", ["--network", "host"]),
    ],
)
def test_the_image_and_its_arguments(read, flags, image, arguments):
    (queue,) = read(f"daemon {flags} --queue a")[1]
    section = queue.sections[queue.backend]
    assert (f"--{queue.backend}", section["image"], section["image_arguments"]) == (flags[:8], image, arguments)


def test_flags_outrank_variables_and_the_file(read):
    flags = "--git-user flag --git-pass --gpus --downtime '9-17 MON' -OO --log-level debug --child-report-tags 'a b' c"
    (queue,) = read(f"daemon --queue a {flags}", CLEARML_AGENT_GIT_USER="variable", MINE="1")[1]
    assert (queue.git.hosts[0].user, queue.git.hosts[0].password) == ("flag", "--gpus")
    assert queue.environment == {"PYTHONOPTIMIZE": "2", "CLEARML_LOG_LEVEL": "DEBUG"}
    assert queue.inherited.keys() == {"HOME", "MINE", "CLEARML_WORKER_TAGS"}
    section = queue.sections["clearml"]
    assert (section.get("uptime"), section["downtime"], section["worker_tags"]) == (None, ["9-17 MON"], ["a b", "c"])


def test_global_flags_and_argument_files(read, tmp_path):
    (tmp_path / "my file.conf").write_text((tmp_path / "clearml.conf").read_text() + "\nagent.worker_name: named")
    (tmp_path / "args").write_text("--queue\na b\n\n--gpus 1\n", encoding="utf-8-sig", newline="\r\n")
    for text in (
        f"--config '~/my file.conf' daemon @{tmp_path}/args",
        "daemon @~/args '--config-file=~/my file.conf'",
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(tmp_path))
            line, (queue,) = read(text)
        assert (queue.name, line.worker_id()) == ("a b", "named:gpu1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus zero", "'zero' names no GPUs"),
        ("--gpus 0 --cpu-only", "both given"),
        ("--dynamic-gpus --queue half=0.5", "half=0.5"),
        ("--dynamic-gpus --gpus 0,1 --queue big=4", "from 1 to 2"),
        ("--dynamic-gpus --services-mode", "both given"),
        ("--services-mode many", "not a number"),
        ("--uptime '1-2 MON' --downtime '3-4 MON'", "not both"),
        ("--use-owner-token", "--use-owner-token is not supported"),
        ("--docker ubuntu --detachd", "--detachd"),
        ("--git me", "--git-user or --git-pass"),
        ("--config-file /absent.conf", "/absent.conf"),
        ("@/absent", "No such file"),
    ],
)
def test_a_wrong_command_line_is_refused_with_its_cause(read, flags, message):
    with pytest.raises((TaskAgentError, click.UsageError), match=message):
        read(f"daemon --queue a {flags}")


text = st.text(st.sampled_from('a1 .é"\\${}#/\n\t:='), max_size=8)
names = st.text(st.sampled_from("a1-. é"), min_size=1, max_size=4)
values = st.one_of(text, st.integers(), st.booleans(), st.lists(text.filter(bool), max_size=2))


@settings(max_examples=40)
@given(st.dictionaries(names, values | st.dictionaries(names, values, max_size=2), max_size=3))
def test_written_files_read_back_the_same(data):
    assert parse_hocon(format_hocon(data), "written") == data
