"""Whichever file of the cache is damaged, the next task gets the right packages."""

import os
import threading

import pytest

from task_agent.envs.cache import integrity
from task_agent.envs.portable.cache import fingerprints, seals
from task_agent.envs.portable.cache.downloads import DownloadCache
from task_agent.node.cache import eviction, watches
from task_agent.node.disk.files import remove_tree
from tests.rigs.environments import build_sdist, project_files, serve, write_files
from tests.support.waiting import wait_for

# uv keeps a second link to each file of 4 KiB or more, by its hash.
TOY = {"toy/__init__.py": "#" * 5000 + "\nVERSION = '1.0'\n"}


def zero_the_end(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size - file.seek(path.stat().st_size // 2)))


def keeping_times(damage):
    def quietly(path):
        status = path.stat()
        damage(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    return quietly


DAMAGES = {
    "zeroed": keeping_times(zero_the_end),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "garbage": keeping_times(lambda path: path.write_bytes(b"\xff" * (path.stat().st_size or 9))),
    "deleted": os.unlink,
}
SITE = "envs/*/lib/*/site-packages"


def damage(machine, pattern, how):
    path = min(machine.paths.cache.glob(pattern))
    for opened in (path.parent, path):
        opened.chmod(opened.stat().st_mode | 0o200)
    DAMAGES[how](path)


def run_task(machine, *packages, **options):
    task = machine.prepare(packages=packages, **options)
    assert task.python("import toy; print(toy.VERSION)") == "1.0"
    wait_for(lambda: (task.base / seals.COMPILED).exists(), "bytecode")
    task.end()
    return task


@pytest.mark.parametrize(
    ("pattern", "how", "reused"),
    [
        (f"{SITE}/toy/__init__.py", "zeroed", False),
        (f"{SITE}/toy/__init__.py", "deleted", False),
        (f"{SITE}/toy/__pycache__/*.pyc", "truncated", True),
        ("envs/*/manifest.json", "garbage", False),
        ("envs/*.lock", "deleted", True),
        ("notes/" + "?" * 24, "garbage", True),
        ("uv/*/archive-v*/*/toy/__init__.py", "deleted", True),
        ("uv/*/files-v*/*/*", "zeroed", False),
        ("uv/*/wheels-v*/**/*.http", "zeroed", True),
        ("uv/*/interpreter-v*/*/*", "zeroed", True),
        ("uv/*/.notes/fingerprint", "zeroed", True),
    ],
)
def test_one_damaged_file(machine, pattern, how, reused):
    machine.wheel("toy", files=TOY)
    with serve(machine.wheels) as (url, _):
        machine.variables["PIP_FIND_LINKS"] = url
        run_task(machine, "toy")
        damage(machine, pattern, how)
        assert run_task(machine, "toy").facts.environment_reused == reused
        assert not run_task(machine, "toy==1.0").facts.environment_reused
    assert eviction.prune(machine.paths.cache, 0)
    assert eviction.usage(machine.paths.cache) == []


def test_a_damaged_source_or_built_wheel_is_not_built_upon(machine):
    build_sdist(machine.wheels, "toy")
    with serve(machine.wheels) as (url, _):
        machine.variables["PIP_FIND_LINKS"] = url
        run_task(machine, "toy")
        for pattern in ("archive-v*/*/toy.py", "sdists-v*/**/*.whl", "sdists-v*/**/BUILD.py"):
            damage(machine, f"uv/*/{pattern}", "truncated")
        run_task(machine, "toy==1.0")


def test_a_damaged_wheel_in_pips_cache_is_built_again(machine):
    build_sdist(machine.wheels, "toy")
    run_task(machine, "toy", queue={"installer": "pip"})
    damage(machine, "uv/*/pip/wheels/**/*.whl", "zeroed")
    run_task(machine, "toy==1.0", queue={"installer": "pip"})


def test_a_damaged_build_dependency_of_the_repositorys_own_package_is_fetched_again(machine):
    machine.wheel("toy", files=TOY)
    files = project_files("own", at_build="import toy; assert toy.VERSION") | {"requirements.txt": "-e ."}
    files["pyproject.toml"] = files["pyproject.toml"].replace("requires = []", 'requires = ["toy"]')
    machine.prepare(files).end()
    damage(machine, "uv/*/archive-v*/*/toy/__init__.py", "truncated")
    assert machine.prepare(files).version("own") == "1.0"


@pytest.mark.parametrize("retired", [False, True])
def test_a_running_tasks_patch_does_not_reach_the_build_of_anothers_own_package(machine, retired):
    machine.wheel("toy", files=TOY)
    files = project_files("own", at_build="import toy; text = f'VERSION = {toy.VERSION}'") | {"requirements.txt": "."}
    files["pyproject.toml"] = files["pyproject.toml"].replace("requires = []", 'requires = ["toy"]')
    machine.prepare(files).end()
    running = machine.prepare(packages=("toy",))
    if retired:  # as when a refresh has replaced it
        seals.retire(running.base)
    running.python("import os, toy; os.chmod(toy.__file__, 0o644); open(toy.__file__, 'a').write('VERSION = 666')")
    later = machine.prepare(files)
    assert (later.facts.environment_reused, later.version("own")) == (True, "1.0")


def test_a_cache_without_checksums_is_not_believed(machine):
    """Release 0.1 left none."""
    machine.wheel("toy", files=TOY)
    run_task(machine, "toy")
    damage(machine, f"{SITE}/toy/__init__.py", "zeroed")
    remove_tree(min(machine.paths.cache.glob("uv/*/.notes")))
    damage(machine, "envs/*/.notes/fingerprint", "deleted")
    run_task(machine, "toy")


def test_bad_bytecode_is_not_lent_to_a_new_base(machine):
    machine.wheel("toy", files=TOY)
    run_task(machine, "toy")
    damage(machine, f"{SITE}/toy/__pycache__/*.pyc", "zeroed")
    run_task(machine, "toy==1.0")


def test_a_warm_start_looks_at_no_file_of_the_base(machine, monkeypatch):
    machine.wheel("toy", files=TOY)
    run_task(machine, "toy")
    run_task(machine, "toy==1.0")  # whose links change the first one's ctimes
    monkeypatch.delattr(fingerprints, "walk")
    assert run_task(machine, "toy").facts.environment_reused


def test_a_base_that_is_too_large_to_watch_is_checked_each_time(machine, monkeypatch):
    monkeypatch.setattr(watches, "_MAX_WATCHES", 5)
    machine.wheel("toy", files=TOY)
    run_task(machine, "toy")
    damage(machine, f"{SITE}/toy/__init__.py", "zeroed")
    assert not run_task(machine, "toy").facts.environment_reused


def test_a_tree_that_made_room_for_another_counts_as_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(watches, "_MAX_WATCHES", 2)
    write_files(tmp_path, {"first/file": "", "second/file": ""})
    watcher = watches.TreeWatcher()
    for name in ("first", "second"):
        watcher.watch(tmp_path / name, [("file", False)])
    (tmp_path / "second/file").write_text("changed")
    assert [watcher.take_changes(tmp_path / name) for name in ("first", "second")] == [None, {"file"}]


@pytest.mark.parametrize("flushed", [False, True])
def test_a_new_boot_reads_all_that_was_not_flushed(machine, monkeypatch, flushed):
    machine.wheel("toy", files=TOY)
    base = run_task(machine, "toy").base
    assert seals.check(base) == []
    if flushed:
        integrity.flush(machine.paths.cache)
    read, checksum = [], fingerprints.checksum
    monkeypatch.setattr(fingerprints, "boot_id", lambda: "the next boot")
    monkeypatch.setattr(fingerprints, "checksum", lambda path: read.append(path) or checksum(path))
    assert seals.check(base) == []
    assert bool(read) != flushed


def test_a_package_that_is_patched_while_it_is_installed_is_fetched_again(tmp_path):
    """The folders are laid out as uv does it, since uv itself cannot be stopped at that moment."""
    module, by_hash = tmp_path / "archive-v0/toy/toy.py", tmp_path / "files-v0/ab/abc"

    def unpack():
        if not by_hash.exists():
            write_files(by_hash.parent, {by_hash.name: "right"})
        module.parent.mkdir(parents=True)
        module.hardlink_to(by_hash)

    def install():
        module.write_text("wrong") if module.exists() else unpack()
        return module.read_text()

    assert [DownloadCache(tmp_path, print).install(install) for _ in range(2)] == ["right", "right"]


def test_damage_is_not_deleted_under_an_installer_that_is_at_work(tmp_path):
    module = tmp_path / "archive-v0/toy/toy.py"
    DownloadCache(tmp_path, print).install(lambda: write_files(module.parent, {module.name: "right"}))
    waiting = threading.Event()
    other = threading.Thread(target=DownloadCache(tmp_path, print, lambda _: waiting.set()).repair)

    def install():
        if not waiting.is_set():
            module.write_text("wrong")
            other.start()
            wait_for(waiting.is_set, "the repair to wait")
            assert module.exists()

    DownloadCache(tmp_path, print).install(install)
    other.join()
    assert not module.exists()


def test_bytecode_that_the_journal_has_lost_is_compiled_again(machine):
    machine.wheel("toy", files=TOY)
    task = machine.prepare(packages=("toy",))
    wait_for((task.base / seals.COMPILED).exists, "bytecode")
    damage(machine, f"envs/*/{seals.JOURNAL}", "garbage")
    assert list(run_task(machine, "toy").base.glob("lib/*/site-packages/toy/__pycache__/*.pyc"))
