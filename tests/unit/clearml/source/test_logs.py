import itertools
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_agent.clearml.config.server import Server
from task_agent.clearml.source import logs
from task_agent.clearml.source.api import ClearmlApi, ServerError
from task_agent.clearml.source.logs import MAX_EVENT_BYTES, LogShipper, split_messages
from task_agent.model.attempt import Attempt
from task_agent.model.logs import Part
from task_agent.model.settings import QueueSettings
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.logs.secret_list import add_secrets


def feed(pieces, max_bytes=16, collapse=True):
    """The messages for output that arrives in these pieces."""
    messages, held = [], b""
    for number, piece in enumerate(pieces, 1):
        held += piece
        cuts = list(split_messages(held, max_bytes, number == len(pieces), collapse))
        messages += [text for text, _ in cuts if text]
        held = held[cuts[-1][1] :] if cuts else held
    assert held == b""
    return messages


def scatter(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


PLACES = st.lists(st.integers(0, 1000), max_size=8)


@given(st.text("ab\n\0é€😀", max_size=80), PLACES)
def test_text_arrives_unchanged_however_it_is_written(text, places):
    messages = feed(scatter(text.encode(), places))
    assert "".join(messages) == text
    assert all(len(message.encode()) <= 16 for message in messages)


@given(st.lists(st.lists(st.text("ab%", min_size=1, max_size=6), min_size=1, max_size=9)), st.booleans(), PLACES)
def test_each_line_ends_as_its_last_redraw(lines, crlf, places):
    data = "".join("\r".join(redraws) + ("\r\n" if crlf else "\n") for redraws in lines).encode()
    assert "".join(feed(scatter(data, places))) == "".join(f"{redraws[-1]}\n" for redraws in lines)


@given(st.binary(max_size=80), PLACES)
def test_any_bytes_become_text_that_the_server_takes(data, places):
    assert all(len(message.encode()) <= 3 * 16 + 1 for message in feed(scatter(data, places)))  # no lone surrogate


def test_nested_bars_collapse_and_redraws_can_be_kept():
    assert feed([b"\router\n\rin 1\x1b[A\n\rin 2\x1b[A", b"\n\rin 3\n"], 100) == ["outer\n", "in 3\n"]
    assert "".join(feed([b"1%\r2%\r", b"3%\r\nend\r\n"], collapse=False)) == "1%\n2%\n3%\nend\n"


class Shipping:
    def __init__(self, clearml, path):
        self.clearml, self.api = clearml, ClearmlApi(Server.of(clearml.config))
        self.task = clearml.create()
        self.attempt = Attempt(self.task, 1, QueueSettings(name="q"), "cpu", (), time.time())
        self.folder = AttemptFolder(path, path / "7/1")
        self.restart(resumed=False)

    def restart(self, resumed=True):
        self.shipper = LogShipper(self.folder, self.attempt, "worker", collapse=True, resumed=resumed)

    def write(self, data, part=Part.TASK):
        append(self.folder.log(part), data)

    def ship(self, ended=False):
        self.shipper.ship(self.api, ended)

    def finish(self):
        while not self.shipper.done:
            self.ship(ended=True)
        return self.clearml.log(self.task)


@pytest.fixture
def shipping(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "SETTLE_S", 0)
    return Shipping(stand_in, tmp_path)


@pytest.mark.parametrize("fault", ["drop", "reset", 503])
@pytest.mark.parametrize("restart", [False, True])
def test_a_batch_of_unknown_fate_is_stored_once(shipping, fault, restart):
    shipping.write(b"setup", Part.SETUP)
    shipping.write(b"one\n")
    shipping.ship()
    shipping.ship()
    shipping.write(b"two\n" * 50_000)
    shipping.clearml.server.fault(fault, "events.add_batch")
    with pytest.raises(ServerError):
        shipping.ship()
    later = int(time.time() * 1000) + 1000
    from_sdk = [{"type": "log", "task": shipping.task, "msg": "", "timestamp": later + n} for n in range(250)]
    shipping.api.add_events(from_sdk)
    shipping.write(b"closing\n", Part.CLOSING)
    if restart:
        shipping.restart()
    assert shipping.finish() == "setup" + "one\n" + "two\n" * 50_000 + "closing\n"


def test_a_batch_that_was_stored_in_part_is_completed(shipping):
    text = "".join(f"{number}\n" for number in range(50_000))
    shipping.write(text.encode())
    shipping.clearml.server.fault("drop", "events.add_batch")
    with pytest.raises(ServerError):
        shipping.ship()
    del shipping.clearml.server.state.events[shipping.task][1]
    assert shipping.finish() == text


def test_batches_shrink_to_what_a_proxy_takes(shipping):
    shipping.clearml.server.max_request_bytes = 20_000
    shipping.write(b"line\n" * 100_000)
    assert shipping.finish() == "line\n" * 100_000


def test_a_bar_is_sent_now_and_then_and_delays_no_line(shipping, monkeypatch):
    monkeypatch.setattr(logs, "HOLD_BAR_S", 3600)
    shipping.write(b"first\r\n" + b"".join(b"\r%d" % number for number in range(100_000)))
    shipping.ship()
    shipping.ship()
    assert shipping.clearml.log(shipping.task) == "first\n"
    monkeypatch.setattr(logs, "HOLD_BAR_S", 0)
    shipping.ship()
    shipping.write(b"\ralmost\rdone\nlast")
    assert shipping.finish() == "first\n99999\ndone\nlast"


def test_a_secret_written_in_two_parts_never_leaves(shipping, monkeypatch):
    monkeypatch.setattr(logs, "HOLD_LINE_S", 0)
    add_secrets(shipping.folder, ["CANARY123456"])
    for data in (b"key CANARY", b"", b"123456\n"):
        shipping.write(data)
        shipping.ship()
    assert shipping.finish() == "key ************\n"


def test_a_huge_line_takes_little_memory(shipping):
    class Counting:
        total = 0

        def add_events(self, events):
            assert max(len(event["msg"]) for event in events) <= MAX_EVENT_BYTES
            self.total += sum(len(event["msg"]) for event in events)

    with shipping.folder.log(Part.TASK).open("wb") as file:
        file.writelines([b"x" * (1 << 20)] * 128)
    server = Counting()
    tracemalloc.start()
    while not shipping.shipper.done:
        shipping.shipper.ship(server, ended=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert server.total == 128 << 20
    assert peak < 16 << 20
