import fcntl
import os
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.cache import eviction
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.cache.eviction import prune, usage
from task_agent.node.disk.locks import locked
from tests.support.wheels import build_wheel

MB = 1 << 20


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def add(cache, name, used, files=None):
    """`files` maps a name to its size in MB, or to the file that it is a hard link to."""
    entry = CacheEntry(cache / name)
    entry.path.mkdir(parents=True, exist_ok=True)
    for file, content in ({"data": 1} if files is None else files).items():
        path = entry.path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(content * MB)) if isinstance(content, int) else path.hardlink_to(content)
    entry.touch()
    os.utime(entry.lock, (used, used))
    return entry


def megabytes(cache):
    return {f"{entry.kind}/{entry.key}": round(entry.bytes / MB) for entry in usage(cache)}


def test_the_least_recently_used_go_first(cache):
    assert (usage(cache), prune(cache, 0)) == ([], 0)
    for name, used in [("git/a", 30), ("envs/b", 10), ("git/c.d", 20), ("envs/e", 40)]:
        add(cache, name, used).path.chmod(0o555)
    assert prune(cache, 5 * MB) == 0
    assert round(prune(cache, int(2.5 * MB)) / MB) == 2
    assert list(megabytes(cache)) == ["envs/e", "git/a"]
    assert not any((cache / ".trash").iterdir())


def test_what_is_pinned_or_locked_stays(cache, tmp_path):
    pinned, locked = add(cache, "envs/pinned", 1), add(cache, "git/locked", 2)
    add(cache, "envs/idle", 3)
    attempt = AttemptFolder(tmp_path / "records/task/1", tmp_path / "task/1")
    attempt.create()
    pinned.pin(attempt)
    with open(locked.lock) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        prune(cache, 0)
        assert {entry.key: entry.in_use for entry in usage(cache)} == {"pinned": True, "locked": True}
    attempt.private.rmdir()
    prune(cache, 0)
    assert usage(cache) == []


def test_nothing_is_left_of_an_evicted_entry_and_its_lock_still_excludes(cache, tmp_path):
    entry, building = add(cache, "envs/old", 1), CacheEntry(cache / "envs/building")
    attempt = AttemptFolder(tmp_path / "records/task/1", tmp_path / "task/1")
    attempt.create()
    entry.pin(attempt)
    attempt.private.rmdir()
    with locked(building.lock):
        prune(cache, 0)
    assert os.listdir(cache / "envs") == ["building.lock"]

    def evict():  # while the other waits on the same file
        holder.close()
        prune(cache, 0)

    holder = open(building.lock)  # noqa: SIM115
    fcntl.flock(holder, fcntl.LOCK_EX)
    with locked(building.lock, wait=evict), building.if_idle() as idle:
        assert not idle


def test_shared_files_count_once(cache):
    old = add(cache, "envs/old", 1, {"torch": 4, "own": 1})
    add(cache, "envs/new", 2, {"torch": old.path / "torch", "own": 1})
    assert megabytes(cache) == {"envs/new": 5, "envs/old": 1}
    assert prune(cache, 7 * MB) == 0
    assert round(prune(cache, int(5.5 * MB)) / MB) == 1


def test_a_package_goes_with_the_last_environment_that_has_it(cache):
    installer, folder = "packages/conda", "https/channel"
    files = {f"{folder}/{name}/{file}": 0 for name in "abc" for file in ["info/repodata_record.json"]}
    packages = add(cache, installer, 9, files | {f"{folder}/{name}/data": 2 for name in "abc"}).path / folder
    os.utime(packages / "c", (0, 0))
    add(cache, "envs/old", 1, {"a": packages / "a/data", "b": packages / "b/data"})
    add(cache, "envs/new", 2, {"b": packages / "b/data"})
    assert round(prune(cache, 5 * MB) / MB) == 2
    assert sorted(os.listdir(packages)) == ["a", "b"]
    assert round(prune(cache, 3 * MB) / MB) == 2
    assert os.listdir(packages) == ["b"]
    assert megabytes(cache) == {installer: 0, "envs/new": 2}


def test_uv_does_without_an_evicted_package(cache, tmp_path):
    wheel = build_wheel(tmp_path, "big", files={"big.py": os.urandom(MB)})
    uv = add(cache, "uv/x", 0, {})

    def install(target):
        options = ["--offline", "--no-config", f"--python={sys.executable}", f"--cache-dir={uv.path}"]
        subprocess.run([find_uv_bin(), "pip", "install", *options, f"--target={target}", wheel], check=True)
        uv.touch()

    install(add(cache, "envs/first", 1, {}).path)
    assert prune(cache, MB // 2) > MB
    assert list(megabytes(cache)) == ["uv/x"]
    install(tmp_path / "second")
    assert (tmp_path / "second/big.py").stat().st_size == MB


def test_sizes_are_remembered_and_growth_is_noticed(cache, monkeypatch):
    entry = add(cache, "git/a", 1)
    prune(cache, 3 * MB)
    entry.touch()
    with monkeypatch.context() as patched:
        patched.setattr(eviction, "walk", None)
        assert prune(cache, 3 * MB) == 0
    (entry.path / "more").write_bytes(os.urandom(3 * MB))
    later = eviction.time.time() + 3600
    os.utime(entry.lock, (later, later))
    monkeypatch.setattr(eviction.time, "time", lambda: later)
    assert round(prune(cache, 3 * MB) / MB) == 4


def test_an_entry_that_is_made_again_while_the_trash_is_emptied_counts(cache, monkeypatch):
    add(cache, "git/a", 1, {"data": 2})
    with monkeypatch.context() as patched:
        patched.setattr(eviction, "remove_tree", lambda _: add(cache, "git/a", 2, {"data": 2}))
        prune(cache, MB)
    assert round(prune(cache, MB) / MB) == 2


def test_what_a_crash_left_is_cleared(cache):
    shutil.copytree(add(cache, "git/a", 1).path, cache / ".trash/half")
    (cache / ".sizes.json").write_text("{")
    assert prune(cache, 2 * MB) == 0
    assert not any((cache / ".trash").iterdir())


def test_old_notes_go(cache):
    (cache / "notes").mkdir(parents=True)
    for name in ("old", "new"):
        (cache / "notes" / name).touch()
    os.utime(cache / "notes/old", (1, 1))
    prune(cache, MB)
    assert os.listdir(cache / "notes") == ["new"]
