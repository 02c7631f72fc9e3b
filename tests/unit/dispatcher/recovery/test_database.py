"""The database is lost, damaged or replaced by an older copy."""

import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from task_agent.dispatcher.requests.task_views import TaskViews
from task_agent.dispatcher.store import Store
from task_agent.model.attempt import Reason
from task_agent.model.errors import TaskAgentError
from task_agent.model.task import Command, TaskSpec
from task_agent.protocol import messages as m

PAGE = 4096


@pytest.fixture
def busy(rig):
    """Task 1 has completed, 2 runs on the only GPU, and 3 and 4 wait."""
    rig.configure(gpus=["0"])
    rig.start()
    rig.run(wrote=["model.pt"])
    rig.submit("long")
    rig.submit("third")
    rig.submit("fourth", after=["3"])
    return rig


def overwrite(path, offset, data):
    """Through another process: closing the file in this one would release SQLite's locks."""
    command = ["dd", f"of={path}", f"seek={offset}", "oflag=seek_bytes", "conv=notrunc", "status=none"]
    subprocess.run(command, input=data, check=True)


def root_page(path, name):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (name,)).fetchone()[0]


def said(rig):
    status = rig.status()
    return " ".join((*status.problems, *status.notices))


@pytest.mark.parametrize(
    "lose", [os.unlink, lambda path: os.truncate(path, 0), lambda path: path.write_text("x" * 9000)]
)
def test_a_running_task_keeps_its_gpu_when_the_database_is_lost(busy, lose):
    busy.stop()
    lose(busy.database)
    busy.start()
    assert busy.submit() == "5"
    assert busy.states() == {"1": "success", "2": "running", "5": "queued"}
    assert busy.show("2").command == ("long",)
    [problem] = busy.status().problems
    assert "under way: task 2" in problem
    assert "task 3, 4" in problem
    busy.call(m.Abort(("2",)))
    busy.end("5")
    assert busy.states() == {"1": "success", "2": "aborted", "5": "success"}
    assert busy.launched == ["1.1", "2.1", "5.1"]


@pytest.mark.parametrize("name", ["tasks.db", "tasks.db-wal", "tasks.db*"])
def test_nothing_is_lost_with_a_file_that_is_deleted_under_a_running_dispatcher(busy, name):
    before = busy.states()
    for file in busy.paths.internal.glob(name):
        file.unlink()
    assert busy.submit() == "5"
    busy.stop()
    assert busy.start().states() == {**before, "5": "queued"}
    assert (busy.status().problems, "No task was lost" in said(busy)) == ((), True)


def test_the_notice_lasts_until_its_folder_is_deleted_and_that_has_the_damaged_file(busy):
    busy.stop()
    overwrite(busy.database, 0, bytes(100))
    damaged = busy.database.read_bytes()
    [kept] = busy.start().paths.internal.glob("recovery-*/tasks.db")
    assert (kept.read_bytes(), str(kept.parent) in said(busy)) == (damaged, True)
    shutil.rmtree(kept.parent)
    assert said(busy) == ""


@pytest.mark.parametrize(
    ("part", "offset", "data"),
    [
        (None, 0, bytes(PAGE)),
        (None, 16, b"\xff\xff"),
        (None, 60, b"\x7f\x01\x02\x03"),
        (None, 60, b"\0\0\0\1"),
        (None, 60, bytes(4)),
        ("tasks_queued", 0, bytes(PAGE)),
        ("tasks_queued", 3, bytes(2)),
        ("sqlite_autoindex_tasks_1", 0, b"\xff" * PAGE),
        ("attempts_open", 0, bytes(PAGE)),
    ],
    ids=lambda value: f"{len(value)}B" if isinstance(value, bytes) else None,
)
def test_damage_to_the_header_or_an_index_loses_nothing(busy, part, offset, data):
    before = busy.states()
    busy.stop()
    overwrite(busy.database, (root_page(busy.database, part) - 1 if part else 0) * PAGE + offset, data)
    assert busy.start().states() == before
    assert "No task was lost" in said(busy)
    for task in "234":
        busy.end(task)
    assert busy.launched == ["1.1", "2.1", "3.1", "4.1"]


def test_damage_is_found_while_running(busy):
    before = busy.states()
    busy.dispatcher.store.db.checkpoint()
    overwrite(busy.database, PAGE, bytes(8 * PAGE))
    busy.pass_time(1)
    assert "rebuilt" in said(busy)
    busy.stop()
    assert busy.start().states() == before


def test_one_changed_letter_in_a_command_fails_that_task_and_no_other(busy):
    other = busy.submit("fifth")
    busy.stop()
    overwrite(busy.database, busy.database.read_bytes().index(b'"third"') + 1, b"T")
    busy.start().end("2")
    busy.end(other)
    assert busy.states() == {
        "1": "success",
        "2": "success",
        "3": "interrupted",
        "4": "dependency-failed",
        "5": "success",
    }
    with pytest.raises(TaskAgentError, match="submit it again"):
        busy.call(m.Retry("3", "token"))


def test_a_task_whose_dependencies_are_lost_does_not_run_without_them(busy):
    busy.stop()
    overwrite(busy.database, (root_page(busy.database, "dependencies") - 1) * PAGE, bytes(PAGE))
    assert busy.start().states() == {"1": "success", "2": "running", "3": "queued", "4": "interrupted"}


def test_a_damaged_page_in_a_long_table_costs_only_its_own_rows(rig):
    rig.start().call(m.Drain(True))
    rig.call(
        m.Submit(
            "token", TaskSpec("t", Command("program", ("echo", "<{n}>"))), sweep={"n": tuple(map(str, range(1500)))}
        )
    )
    rig.stop()
    image = rig.database.read_bytes()
    page = image.index(b"<700>") // PAGE * PAGE
    overwrite(rig.database, page, bytes(PAGE))
    states = list(rig.start().states().values())
    assert (len(states), states.count("interrupted")) == (1500, image[page : page + PAGE].count(b'"echo"'))


@pytest.mark.parametrize("with_counters", [True, False])
def test_an_older_copy_runs_nothing_twice_and_gives_no_id_twice(busy, with_counters):
    busy.stop()
    old = busy.database.read_bytes()
    busy.start().end("2", Reason.EXIT_CODE)
    busy.end("3")
    assert busy.submit() == "5"
    busy.end("4")
    busy.stop()
    busy.database.write_bytes(old)
    if not with_counters:
        busy.paths.records.with_name("counters").unlink()
    busy.start().end("5")
    assert busy.run() == "6"
    assert busy.states() == {**dict.fromkeys("13456", "success"), "2": "exit-code"}
    assert busy.launched == [f"{task}.1" for task in "123456"]


def test_an_older_copy_keeps_its_queue_if_nothing_was_withdrawn_since(busy):
    busy.stop()
    old = busy.database.read_bytes()
    busy.start().submit()
    busy.stop()
    busy.database.write_bytes(old)
    assert busy.start().states() == {"1": "success", "2": "running", "3": "queued", "4": "queued"}
    assert ("task 5" in said(busy), busy.submit()) == (True, "6")


def test_an_older_copy_does_not_bring_back_to_life_what_ran_and_was_removed(busy):
    busy.stop()
    old = busy.database.read_bytes()
    busy.start()
    for task in "234":
        busy.end(task)
    busy.remove("2", "3", "4")
    busy.stop()
    busy.database.write_bytes(old)
    assert busy.start().states() == {"1": "success", **dict.fromkeys("234", "interrupted")}
    assert len(busy.launched) == 4


def test_a_log_that_was_cut_short_by_damage_runs_nothing_twice(busy, tmp_path):
    busy.end("2")
    busy.end("3")
    os.system(f"cp -a {busy.database}* {tmp_path}")  # what a killed dispatcher leaves
    busy.stop()
    for name in ("tasks.db", "tasks.db-wal"):
        shutil.copy(tmp_path / name, busy.paths.internal)
    wal = busy.database.with_name("tasks.db-wal")
    overwrite(wal, wal.stat().st_size // 3, b"\xff" * 100)
    busy.start().end("4")
    assert busy.states() == dict.fromkeys("1234", "success")
    assert busy.launched == ["1.1", "2.1", "3.1", "4.1"]


def test_damage_anywhere_leaves_readers_and_the_dispatcher_working(busy):
    busy.stop()
    whole, counters = busy.database.read_bytes(), busy.paths.records.with_name("counters")
    seen, chance = counters.read_bytes(), random.Random(0)
    used = [offset for offset, byte in enumerate(whole) if byte]
    for _ in range(int(os.environ.get("DAMAGES", 10))):
        busy.database.write_bytes(whole)
        counters.write_bytes(seen)
        overwrite(busy.database, chance.choice(used), chance.randbytes(chance.choice([1, 8, 100])))
        with closing(Store(busy.paths, read_only=True)) as store:
            store.retry_after_rebuild(lambda store=store: TaskViews(busy.paths, store, str).list_tasks(m.ListTasks()))
        states = busy.start().states()
        assert (states["1"], states["2"], busy.status().gpus[0].tasks) == ("success", "running", ("2",))
        assert (busy.submit(), busy.launched) == ("5", ["1.1", "2.1"])
        busy.stop()


def test_a_copy_of_the_one_file_is_whole_after_a_clean_stop(busy, tmp_path):
    busy.dispatcher.close()
    os.system(f"cp {busy.database} {tmp_path}/copy.db")
    with closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        assert copy.execute("SELECT count(*) FROM tasks").fetchone() == (4,)


def test_a_first_start_and_a_restart_are_no_recovery(busy):
    busy.stop()
    assert said(busy.start()) == ""
