"""doctor, top, metrics and the health endpoint."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from task_agent.config.loading import load_settings
from task_agent.plugins import plugin_names
from tests.support.netns import Namespace, entered
from tests.support.waiting import wait_for

ETC = Path(__file__).parents[2] / "etc/task-agent"


def failures(agent):
    checks = json.loads(agent("doctor", "--json", code=1).stdout)
    failed = {check["subject"]: check for check in checks if not check["ok"]}
    assert all(check["fix"] for check in failed.values())
    return failed


def test_the_shipped_files_say_what_no_files_say(tmp_path):
    shipped, built_in = load_settings(ETC), load_settings(tmp_path)
    assert shipped.agent == built_in.agent
    assert [replace(queue, sections={}) for queue in shipped.queues.values()] == list(built_in.queues.values())


@pytest.mark.parametrize("name", [*plugin_names("backend"), "clearml"])
def test_each_example_is_a_valid_queue(agent, name):
    (agent.root / "clearml.conf").write_text(
        'api { api_server = "http://127.0.0.1:8008", credentials { access_key = a, secret_key = b } }'
    )
    example = (ETC / f"queues.d/{name}.conf.example").read_text()
    agent.queue("example", example.replace("/etc/task-agent", str(agent.root)))
    queue = load_settings(agent.config).queues["example"]
    assert name in (queue.backend, queue.source)


def test_a_daemon_that_starts_unasked_gets_the_variables_that_its_files_name(agent):
    agent.queue("default", "environment { DATA = ${DATA_ROOT}, MAYBE = ${?OPTIONAL} }")
    agent.env.update(DATA_ROOT="/data", OPTIONAL="yes", UNRELATED="leaked")
    assert agent("run", "--", "sh", "-c", 'echo "$DATA $MAYBE $UNRELATED"').stdout == "/data yes \n"


def test_hiding_the_gpus_from_one_command_does_not_hide_them_from_its_daemon(agent):
    agent("run", "--", "true", env={**agent.env, "CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA_VISIBLE_DEVICES" not in psutil.Process(agent.json("status")["dispatcher"]["pid"]).environ()


def test_doctor_passes_a_sound_machine_with_and_without_a_daemon(agent):
    assert "daemon: not running" in agent("doctor").stdout
    agent("daemon", "--detached")
    assert f"pid {agent.json('status')['supervisor']['pid']}" in agent("doctor").stdout


def test_doctor_names_each_fault_once(agent):
    agent.configure('disk.min_free = "1000000TB"', gpus=["0"])
    agent.queue("typo", 'gpu_groups = ["0", "7"]')
    agent.queue("boxed", f'backend = docker\ndocker.host = "unix://{agent.root}/absent.sock"')
    failed = failures(agent)
    assert set(failed) == {"disk", "queue typo", "docker (queue boxed)"}
    assert "no GPU 7" in failed["queue typo"]["detail"]


def test_doctor_names_a_bad_key_and_missing_git(agent):
    agent.queue("train", "slot = 2")
    agent.env["PATH"] = str(agent.home)
    failed = failures(agent)
    assert "slots" in failed["configuration"]["fix"]
    assert failed["git"]["fix"] == "sudo apt install git"


def test_doctor_looks_with_the_daemons_environment(agent):
    agent("daemon", "--detached", env={**agent.env, "PATH": str(agent.home)})
    assert shutil.which("git", path=agent.env["PATH"])
    assert "git" in failures(agent)


def test_doctor_sees_a_socket_that_is_open_to_everyone_and_its_fix_works(agent):
    agent("doctor")
    for folder in (agent.state, agent.state / "run"):
        folder.chmod(0o755)
    subprocess.run(failures(agent)["permissions"]["fix"].removeprefix("sudo "), shell=True, check=True)
    agent("doctor")


def test_doctor_asks_the_server_and_shows_no_secret(agent, stand_in):
    stand_in.serve(agent)
    assert "ClearML server (queue remote)" in agent("doctor").stdout
    stand_in.config["api"]["credentials"]["secret_key"] = "CANARY123456"
    stand_in.serve(agent)
    failed = failures(agent)
    assert list(failed) == ["ClearML credentials (queue remote)"]
    assert "CANARY" not in str(failed)


def test_a_server_has_been_told_when_an_interrupt_returns(agent, gates, stand_in):
    stand_in.start(agent)
    task = stand_in.submit_gated(gates, "first")
    gates.wait_started("first")
    agent("daemon", "--stop")
    agent("drain", "--interrupt")
    assert stand_in.status(task) == "failed"
    agent("status", code=1)


def test_top_follows_tasks_through_a_restart_and_quits_on_q(agent, gates):
    agent.configure(gpus=["0"])
    first = gates.submit("first")
    gates.submit("second")
    gates.wait_started("first")
    assert f"task {first}" in agent("top").stdout

    terminal, theirs = pty.openpty()
    os.set_blocking(terminal, False)
    env = {**agent.env, "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    top = agent.popen("top", "--interval", "0.1", stdin=theirs, stdout=theirs, env=env)

    def shows(text):
        seen = b""

        def read():
            nonlocal seen
            with suppress(BlockingIOError):
                seen += os.read(terminal, 1 << 20)
            return text.encode() in seen

        wait_for(read, f"{text!r} on the screen")

    shows("1 running, 1 waiting")
    agent("daemon", "--stop")
    shows("the daemon is not running")
    agent("daemon", "--detached")
    gates.release("first")
    shows("1 running, 0 waiting")
    os.write(terminal, b"q")
    shows("\x1b[?1049l")  # back to the shell's screen
    assert top.wait() == 0
    os.close(terminal)
    os.close(theirs)


@pytest.fixture
def private_network():
    with Namespace() as namespace, entered(namespace.path):
        yield


def get(port, path):
    with requests.Session() as session, suppress(requests.ConnectionError):
        session.trust_env = False
        return session.get(f"http://127.0.0.1:{port}{path}")


def serving(port):
    return wait_for(lambda: get(port, "/health"), f"an answer on port {port}")


def test_metrics_count_what_happened(private_network, agent, gates):
    agent.configure("metrics.port = 9464", gpus=["0"])
    for code in (0, 0, 3):
        agent("run", "--", "sh", "-c", f"exit {code}", code=code)
    gates.submit("first")
    gates.submit("second")
    gates.wait_started("first")
    assert serving(9464).json()["status"] == "ok"

    families = text_string_to_metric_families(get(9464, "/metrics").text)
    value = {(s.name.removeprefix("task_agent_"), *s.labels.values()): s.value for f in families for s in f.samples}
    assert value["queue_depth", "default"] == value["queue_running", "default"] == value["gpu_leases", "0"] == 1
    ended = [value["attempts_ended_total", "default", reason] for reason in ("success", "exit-code", "timeout")]
    assert ended == [2, 1, 0]
    assert value["wait_seconds_count", "default"] == value["setup_seconds_count", "default"] >= 3
    assert value["setup_seconds_sum", "default"] > 0
    assert value["environment_cache_hits_total", "default"] >= 2
    assert value["outbox_backlog",] == 0
    assert get(9464, "/other").status_code == 404
    listening = subprocess.check_output(["ss", "-Htuln"], text=True).splitlines()
    assert [line.split()[4] for line in listening] == ["127.0.0.1:9464"]


def test_health_follows_the_dispatcher_and_the_port_follows_a_reload(private_network, agent):
    agent.queue("default")
    agent.queue("stuck", 'gpu_groups = ["7"]')
    agent("daemon", "--detached")
    assert subprocess.check_output(["ss", "-Htuln"]) == b""

    with socket.create_server(("127.0.0.1", 9464)):
        agent.configure("metrics.port = 9464")
        agent("reload")
        assert "metrics" in failures(agent)
        agent("run", "--", "true")
    health = serving(9464).json()
    assert (health["status"], health["blocked_queues"]) == ("degraded", ["stuck"])

    agent.configure("metrics.port = 9465")
    agent("reload")
    serving(9465)
    wait_for(lambda: get(9464, "/health") is None, "the old port to close")

    os.kill(agent.json("status")["dispatcher"]["pid"], signal.SIGSTOP)
    assert get(9465, "/health").status_code == 503
