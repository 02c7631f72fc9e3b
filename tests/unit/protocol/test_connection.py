"""A connection over a scripted transport, with a clock that only waiting moves."""

from types import SimpleNamespace

import pytest
from msgspec import msgpack

from task_agent.model.errors import InvalidSpec, NoSuchTask, Unreachable
from task_agent.protocol import connection
from task_agent.protocol import messages as m
from task_agent.protocol.connection import Connection

REQUEST = m.Retry("1", "token")


class ScriptedTransport:
    """`script` has one step for each `receive`: None for silence, an exception, or a reply's status and value."""

    start_command = "the start command"

    def __init__(self):
        self.script, self.sent, self.now = [], [], 0.0
        self.is_running, self.crash_message = True, None

    def connect(self):
        return self.is_running

    def send(self, frames):
        self.sent.append(frames)

    def receive(self, timeout_s):
        step = self.script.pop(0) if self.script else None
        if isinstance(step, Exception):
            raise step
        if step is None:
            self.now += timeout_s
            return None
        status, value, *id = step
        return [m.PROTOCOL, id[0] if id else self.sent[0][1], status, msgpack.encode(value)]

    def close(self):
        pass

    def daemon_is_running(self):
        return self.is_running

    def crash_loop(self):
        return self.crash_message


@pytest.fixture
def transport(monkeypatch):
    transport = ScriptedTransport()
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: transport.now))
    return transport


def silence(seconds):
    return [None] * round(seconds / connection.POLL_S)


def test_the_same_request_is_sent_again_after_a_restart(transport):
    transport.script = [ConnectionResetError(), (m.OK, 2)]
    assert Connection(transport).call(REQUEST) == 2
    assert transport.sent == [transport.sent[0]] * 2


def test_the_reply_to_another_request_is_skipped(transport):
    transport.script = [(m.OK, 1, b"other"), (m.OK, 2)]
    assert Connection(transport).call(REQUEST) == 2


def test_an_error_is_raised_with_its_type_message_and_hint(transport):
    transport.script = [(b"no-such-task", ("what", "what next"))]
    with pytest.raises(NoSuchTask, match="what\nhint: what next"):
        Connection(transport).call(REQUEST)


def test_without_a_daemon_it_fails_or_has_one_started(transport):
    transport.is_running, transport.script = False, [(m.OK, 2)]
    with pytest.raises(Unreachable, match="start it with: the start command"):
        Connection(transport).call(REQUEST)
    assert Connection(transport, lambda: setattr(transport, "is_running", True)).call(REQUEST) == 2


def test_a_silent_dispatcher_is_reported_once_and_then_times_out(transport):
    stalls = []
    with pytest.raises(Unreachable, match="did not answer within 60 s"):
        Connection(transport, on_stalled=stalls.append).call(REQUEST, 60)
    assert stalls == ["the dispatcher does not answer"]


def test_a_long_wait_is_no_stall_while_pings_are_answered(transport):
    stalls = []
    transport.script = [*silence(6), (m.OK, {}, b"ping")] * 10 + [(m.OK, 2)]
    assert (Connection(transport, on_stalled=stalls.append).call(REQUEST, None), stalls) == (2, [])


def test_a_crash_loop_fails_a_call_only_if_that_has_a_timeout(transport):
    stalls = []
    transport.crash_message, transport.script = "it keeps dying", [*silence(30), (m.OK, 2)]
    assert (Connection(transport, on_stalled=stalls.append).call(REQUEST, None), stalls) == (2, ["it keeps dying"])
    with pytest.raises(Unreachable, match="it keeps dying"):
        Connection(transport).call(REQUEST)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: m.ShowTask("\udcff"), "not UTF-8"),
        (lambda: m.PruneCache(1 << 70), "too large"),
        (lambda: m.ShowTask("x" * m.MAX_MESSAGE_BYTES), "over 64 MiB"),
    ],
)
def test_what_cannot_be_encoded_is_refused_before_sending(transport, make, problem):
    with pytest.raises(InvalidSpec, match=problem):
        Connection(transport).call(make())
    assert transport.sent == []
