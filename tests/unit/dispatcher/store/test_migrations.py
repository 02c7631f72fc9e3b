"""From format 1 to format 2, also with a crash on the way and with a file that was damaged before."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from task_agent.dispatcher.requests.task_views import TaskViews
from task_agent.dispatcher.store import Store, StoreFailed
from task_agent.dispatcher.store.files import DatabaseFiles
from task_agent.model.logs import Cursor, Part
from task_agent.protocol import messages as m

STATES = {"1": "success", "2": "exit-code", "3": "running", "4": "queued", "5": "aborted"}


@pytest.fixture
def old(rig):
    rig.paths.state.mkdir()
    archive = Path(__file__).parents[3] / "data/state-format-1.tar.gz"
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", rig.paths.state], check=True)
    return rig


def test_a_reader_sees_tasks_and_logs_and_changes_nothing(old):
    def everything():
        return {path: path.is_file() and path.read_bytes() for path in old.paths.state.rglob("*")}

    before = everything()
    with closing(Store(old.paths, read_only=True)) as store:
        views = TaskViews(old.paths, store, str)
        assert {task.id: task.reason or task.state for task in views.list_tasks(m.ListTasks())} == STATES
        assert views.detail("4").after == ("3",)
        assert views.log_reader(m.ReadLog("1", Cursor(1, Part.TASK)))().data == b"epoch 1 good " + b"*" * 16 + b"\n"
    assert everything() == before


def test_records_leave_the_tasks_tree_once_their_attempt_is_closed(old):
    assert old.start().states() == STATES
    assert [path.parts[-3] for path in old.paths.tasks.glob("[!.]*/*/task.log")] == ["3"]
    old.end("3")
    old.pass_time(5)
    assert list(old.paths.tasks.glob("[!.]*/*/task.log")) == []
    assert (old.paths.records / "3/1/task.log").read_text() == "epoch 1 long \n"
    assert (old.paths.tasks / "3/1/code/model.pt").read_text() == "weights"


@pytest.mark.parametrize("step", ["write_replacement", "install_replacement"])
def test_a_migration_that_is_cut_short_is_done_again(old, monkeypatch, step):
    def fail(files, *_):
        if step == "write_replacement" or files.path.with_name("tasks.db.new").exists():
            raise OSError("the power is gone")

    with monkeypatch.context() as patch, pytest.raises(StoreFailed):
        patch.setattr(DatabaseFiles, step, fail)
        Store(old.paths)
    assert (old.start().states(), old.status().notices) == (STATES, ())


def test_a_format_1_file_without_its_header_is_still_read(old):
    with old.database.open("r+b") as file:
        file.write(bytes(100))
    assert old.start().states() == STATES


def test_secrets_and_uses_of_files_in_format_1_rows_are_treated_like_new_ones(old):
    with closing(sqlite3.connect(old.database, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("INSERT INTO memory VALUES ('gone', ?, 0)", (b"not-a-real-token" * 1000,))
        db.execute("DELETE FROM memory WHERE key = 'gone'")
        use = f'"{old.paths.tasks}/2/1/code"'
        db.execute("""UPDATE tasks SET spec = CAST(replace(spec, '"never"', ?) AS BLOB) WHERE id = '5'""", (use,))
    old.start().remove("1")
    assert b"not-a-real-token" not in subprocess.check_output(["cat", *old.paths.internal.glob("tasks.db*")])
    assert old.dispatcher.store.file_uses.users(["2"]) == [("5", "2")]


def test_keep_outputs_counts_from_a_format_1_tasks_end_and_leaves_its_log(old):
    old.configure(default='keep_outputs = "1h"')
    old.clock.advance(100 * 3600)
    with closing(sqlite3.connect(old.database, isolation_level=None)) as db:
        db.execute("UPDATE tasks SET ended_at = ? WHERE id = '1'", (old.clock.wall() - 1800,))
    old.start().pass_time(1700)
    assert (old.paths.tasks / "1/1/code/model.pt").exists()
    old.pass_time(200)
    assert ((old.paths.tasks / "1").exists(), (old.paths.records / "1/1/task.log").exists()) == (False, True)
