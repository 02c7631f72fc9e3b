"""A log over its limit loses only its middle."""

import pytest

from task_agent.model.logs import Cursor, Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.logs.secret_list import add_secrets
from task_agent.node.logs.trimming import trim_log
from tests.unit.node.logs.helpers import SECRET, drain, shown


def test_a_log_over_its_limit_keeps_head_and_tail_and_frees_the_rest(tmp_path):
    folder, limit = AttemptFolder(tmp_path, tmp_path / "7/1"), 1 << 16
    add_secrets(folder, ["CANARY123456"])
    for _ in range(2):
        append(folder.log(Part.TASK), b"CANARY123456 " * 200_000)
        trim_log(folder, limit)
    append(folder.log(Part.TASK), b"the end")
    seen, _ = drain(folder, Cursor(), True)
    head, notice, tail = seen.split(b"\n")
    assert set(head) | set(tail.removesuffix(b"the end")) == set(b"* ")
    assert b"left out" in notice
    assert limit - 100 < len(head) + len(tail) <= limit
    assert folder.log(Part.TASK).stat().st_blocks * 512 < 2 * limit


@pytest.mark.parametrize("record", [None, b"", b"\0\0\0\0", b"32768", b"32768 25", b"32768 256723"])
def test_a_cut_log_reads_sensibly_when_the_record_of_the_cut_is_damaged(folder, record):
    add_secrets(folder, [SECRET])
    append(folder.log(Part.TASK), f"{SECRET} ".encode() * 200_000 + b"the end")
    trim_log(folder, 1 << 16)
    folder.log_gap.unlink() if record is None else folder.log_gap.write_bytes(record)
    head, *notices, tail = filter(None, shown(folder, keep_zeros=True).split(b"\n"))
    assert set(head) | set(tail.removesuffix(b"the end")) == set(b"* ")
    assert min(len(head), len(tail)) > 32_000
    assert notices and all(b"bytes left out" in notice for notice in notices)
    trim_log(folder, 1 << 16)
    assert b"the log is over max_log_size" in shown(folder)
