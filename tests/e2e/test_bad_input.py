"""Malformed requests and tasks fail alone."""

from contextlib import closing

import msgspec
import pytest
import zmq

from task_agent.model.task import Command, TaskSpec
from task_agent.node.paths import Paths
from task_agent.protocol.connection import Connection
from task_agent.protocol.messages import PROTOCOL, Submit
from task_agent.protocol.sockets import control_socket, endpoint, new_socket
from task_agent.protocol.transport import IpcTransport
from tests.support.waiting import wait_for

DYING_BACKEND = """
import os
from task_agent_backends.venv import VenvBackend

class Odd(VenvBackend):
    def probe(self, thorough=False):
        if os.path.exists({fatal!r}):
            os._exit(1)
        return super().probe(thorough)
"""


@pytest.fixture
def paths(agent):
    agent("daemon", "--detached")
    return Paths(agent.config, agent.state, agent.state / "cache")


@pytest.fixture
def call(paths):
    with closing(Connection(IpcTransport(paths))) as connection:
        yield connection.call


def test_a_malformed_message_gets_an_error_and_the_daemon_goes_on(agent, paths):
    pid = agent.json("status")["dispatcher"]["pid"]
    with new_socket(zmq.DEALER) as socket:
        socket.connect(endpoint(control_socket(paths)))
        socket.send(b"one frame")
        bodies = (b"\xc1", b"", msgspec.msgpack.encode({"type": "Nope"}), msgspec.msgpack.encode({"type": "Abort"}))
        for protocol, body in (*((PROTOCOL, body) for body in bodies), (b"999", b"")):
            socket.send_multipart([protocol, b"id", body])
            _, _, kind, reply = socket.recv_multipart()
            assert (kind, "restart the daemon" in msgspec.msgpack.decode(reply)[1]) == (b"error", True)
    assert agent.json("status")["dispatcher"]["pid"] == pid


def test_paths_that_lead_out_of_a_tasks_folder_fail_that_task_alone(agent, call):
    outside, true = agent.root / "outside", Command("program", ("true",))
    outside.mkdir()
    specs = [
        TaskSpec("t", true, workdir="../../../.."),
        TaskSpec("t", true, workdir=str(outside)),
        TaskSpec("t", true, files={f"{outside}/made": b""}),
        TaskSpec("t", true, files={"../made": b""}),
        TaskSpec("t", true, links={"a": str(outside), "a/made": str(outside)}),
        TaskSpec("t", true, environment={"A=B": "\0"}),
        TaskSpec("t", Command("program", ())),
        TaskSpec("t", Command("program", ("echo", "\0"))),
    ]
    for number, spec in enumerate(specs):
        [task] = call(Submit(f"token{number}", spec)).ids
        ended = agent.wait(task)
        assert ended["state"] == "failed"
        assert "traceback" not in ended["message"]
    assert list(outside.iterdir()) == []
    agent("run", "true")


def test_a_repeated_submit_is_one_task(agent, call):
    request = Submit("token", TaskSpec("t", Command("program", ("true",))))
    assert call(request) == call(request)
    assert len(agent.json("ls")) == 1


def plugin(agent, source):
    (agent.root / "odd-1.dist-info").mkdir()
    (agent.root / "odd-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: odd\nVersion: 1\n")
    (agent.root / "odd-1.dist-info/entry_points.txt").write_text("[task_agent.backends]\nodd = odd:Odd\n")
    (agent.root / "odd.py").write_text(source)
    agent.env["PYTHONPATH"] = str(agent.root)
    agent.queue("default", "")
    agent.queue("odd", "backend = odd\nodd.key = 1")


def test_a_broken_plugin_disables_only_its_queues(agent):
    plugin(agent, "import missing_sdk\n")
    agent("daemon", "--detached")
    assert "missing_sdk" in agent.show(agent.submit("-q", "odd", "true"))["waiting"]
    agent("run", "true")


def test_a_worker_that_dies_in_a_loop_is_named_and_its_task_is_not_blamed(agent):
    (fatal := agent.root / "fatal").touch()
    plugin(agent, DYING_BACKEND.format(fatal=str(fatal)))
    agent.queue("odd", "backend = odd\ncpu_worker = odd")
    agent("daemon", "--detached")
    task = agent.submit("-q", "odd", "true")
    wait_for(lambda: "the worker odd has died" in agent.show(task)["waiting"], "the deaths to be counted")
    assert "the worker odd has died" in agent.json("status")["problems"][0]
    fatal.unlink()
    assert (agent.wait(task)["state"], agent.show(task)["attempts"]) == ("completed", 1)
