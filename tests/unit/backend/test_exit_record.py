import os

import pytest

from task_agent.backend import Cause, ExitRecord, Reason


def test_a_record_is_decoded_among_a_wrappers_own_notes():
    text = b"started\nready\nexit 3 itself   \n\nkilled sleep 5\nkilled \nkilled sh -c \rexit 0 agent\nsynced\n"
    assert ExitRecord.decode(text) == ExitRecord(3, Cause.ITSELF, ("sleep 5", "sh -c \rexit 0 agent"), synced=True)


@pytest.mark.parametrize(
    "text",
    [b"", b"started 12 13", b"exit 0", b"exit 0 its", b"exit x itself", b"0", b"\0\xff 1", b"killed exit 0 itself"],
)
def test_an_unfinished_or_damaged_record_is_no_exit(text):
    assert ExitRecord.decode(text) is None


@pytest.mark.parametrize(
    ("cause", "reason", "by_itself"),
    [
        (Cause.ITSELF, None, True),
        (Cause.OUT_OF_MEMORY, Reason.OUT_OF_MEMORY, True),
        (Cause.AGENT, None, False),
        (Cause.OUTSIDE, Reason.INTERRUPTED, False),
        (Cause.UNKNOWN, None, False),
    ],
)
def test_each_cause_has_one_meaning(cause, reason, by_itself):
    status = ExitRecord.decode(f"exit 9 {cause}\n".encode()).status()
    assert (status.code, status.reason, status.by_itself) == (9, reason, by_itself)


def test_a_file_gives_the_time_of_the_exit(tmp_path):
    path = tmp_path / "record"
    assert ExitRecord.read(path) is None
    path.write_text("exit 0 itself\n")
    os.utime(path, (5, 5))
    assert ExitRecord.read(path).status().at == 5


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        # The shim
        (b"exited 0 itself".ljust(128), 0, Cause.ITSELF),
        (b"exited 137 oom".ljust(128), 137, Cause.OUT_OF_MEMORY),
        (b"exited 143 stop".ljust(128), 143, Cause.AGENT),
        (b"exited 0 shutdown".ljust(128), 0, Cause.OUTSIDE),
        # A container
        (b"\nstarted\nready\nexited 3\n", 3, Cause.ITSELF),
        (b"\nstarted\nready\nexited 0\ntold\n", 0, Cause.OUTSIDE),
        (b"\nstarted\nready\nexited 1\nout-of-memory\n", 1, Cause.OUT_OF_MEMORY),
        (b"\nstarted\nready\nexited 0\nout-of-memory\n", 0, Cause.ITSELF),
        # A pod and a batch job
        (b"3 itself\n", 3, Cause.ITSELF),
        (b"143 agent\n", 143, Cause.AGENT),
        (b"0 cluster\n", 0, Cause.OUTSIDE),
        (b"0 slurm\n", 0, Cause.OUTSIDE),
        (b"0 unsure\n", 0, Cause.UNKNOWN),
    ],
)
def test_the_records_of_stored_format_1_are_understood(text, code, cause):
    assert ExitRecord.decode(text) == ExitRecord(code, cause)
