"""A real client and a real dispatcher, taking turns on the test's thread."""

import os

import pytest
from msgspec import msgpack

from task_agent.client import Client
from task_agent.protocol.transport import IpcTransport
from tests.unit.dispatcher.conftest import rig  # noqa: F401


class RigTransport(IpcTransport):
    """Turns the dispatcher's loop while it waits. `on_reply` gets the type of each request whose reply has come."""

    def __init__(self, rig):  # noqa: F811
        super().__init__(rig.paths)
        self.rig, self.sent, self.on_reply = rig, [], lambda kind: None

    def send(self, frames):
        if frames[1] != b"ping":
            self.sent.append((msgpack.decode(frames[2])["type"], len(frames[2])))
        super().send(frames)

    def receive(self, timeout_s):
        self.rig.turn()
        frames = super().receive(0)
        if frames and frames[1] != b"ping":
            self.on_reply(self.sent[-1][0])
        return frames

    def take_sent(self):
        """Return the types of the requests since the last call, and their total size."""
        sent, self.sent = self.sent, []
        return [kind for kind, _ in sent], sum(size for _, size in sent)


@pytest.fixture
def transport(rig):  # noqa: F811
    return RigTransport(rig.start())


@pytest.fixture
def variables(tmp_path):
    return {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")}


@pytest.fixture
def notices():
    return []


@pytest.fixture
def client(transport, variables, notices):
    with Client(transport.rig.paths, variables=variables, notify=notices.append, transport=transport) as client:
        yield client


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text("print(1)\n")
    return tmp_path / "project"
