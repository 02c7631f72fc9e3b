import io
import tarfile

import pytest

from task_agent.backend import BackendUnavailable, unpack_outputs
from task_agent.node.attempts.folder import AttemptFolder


class Answer:
    """What a call of pod.sh's `collect` yields."""

    def __init__(self, *members, breaks_after=None):
        self._data, self._breaks_after = io.BytesIO(), breaks_after
        with tarfile.open(fileobj=self._data, mode="w") as archive:
            for path, kind, text in members:
                member = tarfile.TarInfo(str(path).lstrip("/"))
                member.type, member.mode = kind, 0o4755
                member.size, member.linkname = (len(text), "") if kind == tarfile.REGTYPE else (0, str(text))
                archive.addfile(member, io.BytesIO(str(text).encode()))
        self._data.seek(0)

    def read(self, size=-1):
        if self._data.tell() == self._breaks_after:
            raise BackendUnavailable("the connection broke")
        return self._data.read(512)


@pytest.fixture
def attempt(tmp_path):
    attempt = AttemptFolder(tmp_path / ".agent/attempts/7/1", tmp_path / "7/1")
    attempt.create()
    attempt.code.mkdir()
    (tmp_path / "other").write_text("the host's")
    return attempt


def test_nothing_is_written_outside_the_tasks_tree(tmp_path, attempt):
    code = attempt.code
    (code / "shared").hardlink_to(tmp_path / "other")
    answer = Answer(
        (f"{code}/../../../other", tarfile.REGTYPE, "changed"),
        (attempt.progress, tarfile.REGTYPE, "changed"),
        (code / "up", tarfile.SYMTYPE, tmp_path),
        (code / "up/other", tarfile.REGTYPE, "changed"),
        (code / "stolen", tarfile.LNKTYPE, tmp_path / "other"),
        (code / "shared", tarfile.REGTYPE, "changed"),
    )
    assert len(unpack_outputs(answer, attempt)) == 4
    assert (tmp_path / "other").read_text() == "the host's" and not attempt.progress.exists()
    assert sorted(path.name for path in code.iterdir()) == ["shared", "up"]
    assert ((code / "shared").read_text(), (code / "shared").stat().st_mode & 0o7777) == ("changed", 0o755)


def test_files_beside_and_above_the_code_come_back_whatever_their_names(attempt):
    paths = [attempt.workspace / "progress.json", attempt.workspace / "backend/record.json", attempt.tree / "a/score"]
    assert unpack_outputs(Answer(*((path, tarfile.REGTYPE, "1") for path in paths)), attempt) == []
    assert [path.read_text() for path in paths] == ["1"] * 3


def test_an_attempt_of_format_1_replaces_none_of_the_records_beside_its_code(attempt):
    attempt = attempt._replace(path=attempt.workspace)
    answer = Answer((attempt.progress, tarfile.REGTYPE, "1"), (attempt.scratch / "record.json", tarfile.REGTYPE, "1"))
    assert len(unpack_outputs(answer, attempt)) == 2
    assert not attempt.progress.exists() and not attempt.scratch.exists()


def test_a_broken_connection_leaves_the_old_file_whole(attempt):
    (attempt.code / "checkpoint").write_text("epoch 1")
    with pytest.raises(BackendUnavailable):
        unpack_outputs(
            Answer((attempt.code / "checkpoint", tarfile.REGTYPE, "x" * 50_000), breaks_after=20_480), attempt
        )
    assert [(path.name, path.read_text()) for path in attempt.code.iterdir()] == [("checkpoint", "epoch 1")]
