"""A reader gets the whole log, masked, however it was written."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_agent.model.logs import Cursor, Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.logs.secret_list import add_secrets
from tests.unit.node.logs.helpers import SECRET, drain, shown


@given(
    secrets=st.lists(st.text("ab", min_size=4, max_size=7), max_size=3),
    writes=st.lists(st.text("ab\n", max_size=6), max_size=12),
    max_bytes=st.integers(1, 9),
)
def test_however_it_is_written_and_read_the_log_is_whole_and_masked(secrets, writes, max_bytes):
    text = "".join(writes)
    covered = {at + n for s in secrets for at in range(len(text)) if text.startswith(s, at) for n in range(len(s))}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        folder = AttemptFolder(Path(path), Path(path, "7/1"))
        add_secrets(folder, secrets)
        append(folder.log(Part.SETUP), b"<")
        seen, cursor = b"", Cursor()
        for write in writes:
            append(folder.log(Part.TASK), write.encode())
            more, cursor = drain(folder, cursor, False, max_bytes)
            seen += more
            assert not write.endswith("\n") or seen.endswith(b"\n"), "a whole line was held back"
        append(folder.log(Part.CLOSING), b">")
        seen += drain(folder, cursor, True, max_bytes)[0]
    assert seen.decode() == "<" + "".join("*" if at in covered else c for at, c in enumerate(text)) + ">"


@pytest.mark.parametrize("max_bytes", [5, 1 << 20])
def test_what_a_power_cut_zeroed_is_named_and_shows_no_part_of_a_secret(folder, max_bytes):
    add_secrets(folder, [SECRET])
    written = b"a\0b CANARY12" + bytes(5000) + b"NARY123456 c\n" + bytes(3 << 20)
    append(folder.log(Part.TASK), written)
    lines = [line.partition(b" left out")[0] for line in shown(folder, max_bytes).splitlines()]
    assert lines == [b"a\0b ********", b"[task-agent: 5000 bytes", b"********** c", b"", b"[task-agent: 3145728 bytes"]
    assert shown(folder, keep_zeros=True) == written
