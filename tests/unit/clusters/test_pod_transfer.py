import io
import tarfile

import pytest

from task_agent.backend import BackendUnavailable
from task_agent_backends.kubernetes.transfer import collect


class Answer:
    """What a call of pod.sh's `collect` yields."""

    code, stderr = 0, b""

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
    assert len(collect(answer, [code])) == 3
    assert (tmp_path / "other").read_text() == "the host's"
    assert sorted(path.name for path in code.iterdir()) == ["shared", "up"]
    assert ((code / "shared").read_text(), (code / "shared").stat().st_mode & 0o7777) == ("changed", 0o755)


def test_a_broken_connection_leaves_the_old_file_whole(code):
    (code / "checkpoint").write_text("epoch 1")
    with pytest.raises(BackendUnavailable):
        collect(Answer((code / "checkpoint", tarfile.REGTYPE, "x" * 50_000), breaks_after=20_480), [code])
    assert [(path.name, path.read_text()) for path in code.iterdir()] == [("checkpoint", "epoch 1")]
