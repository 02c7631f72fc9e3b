import io
import tarfile

import pytest

from task_agent.backend import BackendUnavailable
from task_agent.host.attempt_folder import AttemptFolder
from task_agent_backends.kubernetes.unpacking import unpack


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
def code(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "other").write_text("the host's")
    return tmp_path / "code"


def test_nothing_is_written_outside_the_tasks_folders(tmp_path, code):
    (code / "shared").hardlink_to(tmp_path / "other")
    answer = Answer(
        (f"{code}/../other", tarfile.REGTYPE, "changed"),
        (code / "up", tarfile.SYMTYPE, tmp_path),
        (code / "up/other", tarfile.REGTYPE, "changed"),
        (code / "stolen", tarfile.LNKTYPE, tmp_path / "other"),
        (code / "shared", tarfile.REGTYPE, "changed"),
    )
    assert len(unpack(answer, [code], AttemptFolder(tmp_path / "attempt"))) == 3
    assert (tmp_path / "other").read_text() == "the host's"
    assert sorted(path.name for path in code.iterdir()) == ["shared", "up"]
    assert ((code / "shared").read_text(), (code / "shared").stat().st_mode & 0o7777) == ("changed", 0o755)


def test_files_beside_the_code_come_back_but_replace_none_of_the_agents(tmp_path, code):
    attempt = AttemptFolder(tmp_path)
    attempt.scratch.mkdir()
    answer = Answer(
        (tmp_path / "results/score", tarfile.REGTYPE, "1"),
        (attempt.progress, tarfile.REGTYPE, "changed"),
        (attempt.scratch / "record.json", tarfile.REGTYPE, "changed"),
        (tmp_path / "link", tarfile.SYMTYPE, attempt.scratch),
        (tmp_path / "link/record.json", tarfile.REGTYPE, "changed"),
    )
    assert len(unpack(answer, [code], attempt)) == 3
    assert (tmp_path / "results/score").read_text() == "1"
    assert not attempt.progress.exists() and not any(attempt.scratch.iterdir())


def test_a_broken_connection_leaves_the_old_file_whole(code):
    (code / "checkpoint").write_text("epoch 1")
    with pytest.raises(BackendUnavailable):
        answer = Answer((code / "checkpoint", tarfile.REGTYPE, "x" * 50_000), breaks_after=20_480)
        unpack(answer, [code], AttemptFolder(code.parent))
    assert [(path.name, path.read_text()) for path in code.iterdir()] == [("checkpoint", "epoch 1")]
