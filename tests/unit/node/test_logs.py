import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_agent.model.logs import Cursor, Part
from task_agent.model.secrets import mask_secrets, secrets_in
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.logs.reading import read_log
from task_agent.node.logs.secret_list import add_secrets
from task_agent.node.logs.trimming import trim_log


def drain(folder, cursor, ended, max_bytes=1 << 20):
    seen = b""
    while (chunk := read_log(folder, cursor, ended, max_bytes)).data:
        assert len(chunk.data) <= max_bytes
        seen, cursor = seen + chunk.data, chunk.next
    assert chunk.done == ended
    return seen, chunk.next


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


@pytest.mark.parametrize(
    "given",
    [
        {"HF_TOKEN": "s3cr3t"},
        {"AWS_SECRET_ACCESS_KEY": "s3cr3t"},
        {"WANDB_API_KEY": "s3cr3t"},
        {"PGPASSWORD": "s3cr3t"},
        {"git": {"logins": [{"password": "s3cr3t"}]}},
        ["-e", "DB_PASS=s3cr3t"],
        ["--env=API_TOKEN=s3cr3t"],
        {"PIP_INDEX_URL": "https://me:s3cr3t@index.example/simple"},
    ],
)
def test_secrets_are_known_by_name_or_place(given):
    assert "s3cr3t" in set(secrets_in(given))
    assert "s3cr3t" not in str(mask_secrets(given))


def test_ordinary_settings_are_no_secrets():
    ordinary = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "4096",
        "SSH_AUTH_SOCK": "/run/agent",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/key.json",
        "PWD": "/home/me",
        "REMOTE": "ssh://git@git.example:2222/r.git",
    }
    assert list(secrets_in(ordinary)) == []
