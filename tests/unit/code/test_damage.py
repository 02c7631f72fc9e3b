"""One damaged file in a snapshot store, a client's index or a mirror: the code is right, and the store heals."""

import hashlib
import os
import random
import shutil
from contextlib import ExitStack

import pytest

from task_agent.client.project import find_project
from task_agent.client.snapshot import Snapshotter
from task_agent.code import history_packs
from task_agent.code.object_store import ObjectStore
from task_agent.code.seal import Seal
from task_agent.code.snapshot_store import checkout_snapshot, receive_snapshot
from task_agent.model.errors import InvalidSpec, PrepareFailed, TaskAgentError
from task_agent.model.git_settings import GitHost, GitSettings
from task_agent.model.task import Command, TaskSpec
from task_agent.node.disk.files import walk
from tests.rigs.git import PASSWORD, USER, Checkouts, HttpServer, Repo

NOISE = random.Random(0).randbytes(20_000)


def zero(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(bytes(min(100, os.path.getsize(path) - at)))


DAMAGE = {
    "zeroed": lambda path: zero(path, os.path.getsize(path) // 2),
    "truncated": lambda path: os.truncate(path, os.path.getsize(path) * 2 // 3),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


def damage(path, how):
    os.chmod(path, 0o644)
    DAMAGE[how](path)


def files(folder):
    found = (entry for entry in walk(folder, skip=(".git",)) if entry.is_file())
    return {os.path.relpath(entry, folder): (folder / entry.path).read_bytes() for entry in found}


def each_file(folder, how, reset):
    """Damage each file below `folder` in turn, each time from the same start. `reset` seals the restored copy."""
    saved = shutil.copytree(folder, folder.with_name(f"{folder.name}.saved"))
    for name in sorted(files(saved)):
        shutil.rmtree(folder)
        shutil.copytree(saved, folder)
        reset()
        damage(folder / name, how)
        yield name


class Daemon:
    """Both sides of a submit, without the socket between them."""

    def __init__(self, checkouts, repo):
        self.checkouts, self.paths, self.repo = checkouts, checkouts.paths, repo
        self.in_transit = lambda pack: None

    @property
    def store(self):
        [store] = (path for path in self.paths.snapshots.iterdir() if not path.suffix)
        return store

    def submit(self):
        def send(spec, packs, base):
            for pack in packs:
                self.in_transit(pack)
            with ExitStack() as stack:
                receive_snapshot(self.paths, spec.code, [stack.enter_context(pack.open("rb")) for pack in packs], base)
            return (spec.code,)

        spec = TaskSpec("t", Command("program", ("true",)))
        [snapshot] = Snapshotter(self.paths, find_project(self.repo.path, os.environ)).submit(spec, [], send)
        return snapshot

    def check_out(self, snapshot):
        setup = self.checkouts.new_setup(GitSettings())
        checkout_snapshot(snapshot, setup.folder.code, setup)
        return Repo(setup.folder.code)

    def assert_right(self, snapshot):
        assert_same(self.check_out(snapshot), self.repo)


def assert_same(code, repo):
    assert files(code.path) == files(repo.path)
    assert code.git("describe") == repo.git("describe")
    assert code.git("fsck", "--unreachable") == ""


@pytest.fixture
def repo(repo):
    repo.commit({"old.bin": NOISE})
    repo.git("tag", "--annotate", "--message=one", "v1")
    repo.git("rm", "old.bin")
    repo.commit({"f.py": "x=2\n"})
    return repo


@pytest.fixture
def daemon(checkout, repo):
    repo.write({"uncommitted.bin": NOISE[::-1]})
    return Daemon(checkout, repo)


def reseal(daemon):
    return lambda: ObjectStore(daemon.store).seal.renew()


@pytest.mark.parametrize("how", ["zeroed", "deleted"])
def test_the_first_submit_after_damage_to_the_store_works_and_rescues_queued_tasks(daemon, how):
    daemon.assert_right(queued := daemon.submit())
    for _ in each_file(daemon.store, how, reseal(daemon)):
        assert daemon.submit() == queued
        daemon.assert_right(queued)


@pytest.mark.parametrize("how", ["truncated", "emptied"])
def test_a_queued_task_is_rescued_unless_the_only_copy_of_its_files_is_lost(daemon, how):
    daemon.assert_right(queued := daemon.submit())
    failures = []
    for name in each_file(daemon.store, how, reseal(daemon)):
        try:
            daemon.assert_right(queued)
        except PrepareFailed as error:
            assert "the daemon's copy of its files is damaged or gone" in str(error)
            assert NOISE[::-1][:1000] in (daemon.store.with_suffix(".saved") / name).read_bytes()
            failures.append(name)
            daemon.assert_right(daemon.submit())
    assert len(failures) == 1


@pytest.mark.parametrize("how", ["zeroed", "truncated"])
def test_a_task_that_needs_only_the_whole_part_of_a_pack_runs(checkout, tmp_path, how):
    """Git orders a pack of loose files by their ids, so the large file is made to come last."""
    project = Repo(tmp_path / "plain")
    large = next(data for n in range(9999) if blob_id(data := NOISE + b"%d" % n).startswith("ff"))
    project.write({"kept": "small", "large": large})
    daemon = Daemon(checkout, project)
    first = daemon.submit()
    [pack] = daemon.store.glob("objects/pack/*.pack")
    (project.path / "large").unlink()
    second = daemon.submit()
    damage(pack, how)
    assert files(daemon.check_out(second).path) == {"kept": b"small"}
    with pytest.raises(PrepareFailed, match="damaged or gone"):
        daemon.check_out(first)


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def test_damage_that_changes_no_time_is_found_by_the_first_task_and_repaired_by_the_next_submit(daemon):
    queued = daemon.submit()
    for pack in daemon.store.glob("objects/pack/*.pack"):
        damage(pack, "zeroed")
    reseal(daemon)()  # as when the disk itself fails
    with pytest.raises(PrepareFailed, match="damaged or gone"):
        daemon.check_out(queued)
    daemon.assert_right(daemon.submit())


def test_an_index_that_leads_to_the_wrong_object_is_not_believed(checkout, tmp_path):
    project = Repo(tmp_path / "plain")
    project.write({"a": "1", "b": "2"})
    daemon = Daemon(checkout, project)
    queued = daemon.submit()
    [index] = daemon.store.glob("objects/pack/*.idx")
    data = bytearray(index.read_bytes())
    a, b = (1032 + 3 * 24 + (data.index(bytes.fromhex(blob_id(text))) - 1032) // 5 for text in (b"1", b"2"))
    data[a : a + 4], data[b : b + 4] = data[b : b + 4], data[a : a + 4]  # their offsets in the pack
    index.chmod(0o644)
    index.write_bytes(data)
    assert files(daemon.check_out(queued).path) == files(project.path)


@pytest.mark.parametrize("how", DAMAGE)
def test_damage_to_the_clients_index_changes_no_snapshot(daemon, how):
    daemon.repo.write({f"folder/{number}": str(number) for number in range(20)})
    daemon.submit()
    [index] = daemon.paths.cache.glob("submits/*/")
    for name in each_file(index, how, lambda: None):
        daemon.repo.write({"edited": name})
        daemon.assert_right(daemon.submit())


@pytest.mark.parametrize("how", ["zeroed", "truncated", "emptied"])
def test_a_pack_that_is_damaged_on_its_way_is_refused_or_sent_again(daemon, how):
    def damage_the_next(pack):
        daemon.in_transit = lambda pack: None
        damage(pack, how)

    daemon.in_transit = damage_the_next
    with pytest.raises(TaskAgentError, match="submit it again"):
        daemon.submit()
    daemon.assert_right(daemon.submit())
    daemon.repo.write({"new": NOISE[:5000]})
    daemon.in_transit = damage_the_next
    daemon.assert_right(daemon.submit())


@pytest.mark.parametrize("how", DAMAGE)
def test_a_mirror_with_any_one_file_damaged_gives_the_right_code_and_tags(checkout, repo, how):
    checkout(repo.path)
    [mirror] = checkout.paths.cache.glob("git/*/")
    for _ in each_file(mirror, how, Seal(mirror, skip=[history_packs.FOLDER]).renew):
        assert_same(checkout(repo.path, commit=repo.head), repo)


def test_a_store_and_a_mirror_of_the_first_stored_format_are_used(daemon, checkout, repo):
    queued, url, commit = daemon.submit(), repo.path, repo.head
    checkout(url)
    for seal in (daemon.store / "seal.json", *checkout.paths.cache.glob("git/*/seal.json")):
        seal.unlink()
    (apart := daemon.store / "uncommitted/objects/pack").mkdir(parents=True)
    [pack] = (pack for pack in daemon.store.glob("objects/pack/*.pack") if NOISE[::-1][:1000] in pack.read_bytes())
    for file in (pack, pack.with_suffix(".idx")):
        file.rename(apart / file.name)
    daemon.assert_right(queued)
    url.rename(url.with_name("out of reach"))
    assert checkout(url, commit=commit).git("describe").startswith("v1-1-")


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("source", ["snapshot", "mirror"])
def test_a_task_that_overwrites_its_git_folder_harms_no_later_task(checkout, repo, monkeypatch, source, linked):
    if linked:
        monkeypatch.setattr(history_packs, "MAX_COPIED_BYTES", 0)
    daemon = Daemon(checkout, repo)
    queued, url, commit = daemon.submit(), repo.path, repo.head

    def check_out():
        return daemon.check_out(queued) if source == "snapshot" else checkout(url, commit=commit)

    earlier, vandal = check_out(), check_out()
    moved = Repo(url.rename(url.with_name("out of reach")))
    for name in files(vandal.path / ".git"):
        damage(vandal.path / ".git" / name, "zeroed")
    assert_same(check_out(), moved)
    if not linked:
        assert_same(earlier, moved)


@pytest.mark.parametrize("source", ["snapshot", "mirror"])
def test_a_checkout_holds_only_what_its_refs_reach(checkout, repo, source):
    daemon = Daemon(checkout, repo)

    def check():
        code = daemon.check_out(daemon.submit()) if source == "snapshot" else checkout(repo.path)
        assert_same(code, repo)  # which lists unreachable objects too
        return {pack.name for pack in code.path.glob(".git/objects/pack/*.pack")}

    first = check()
    repo.commit({"key": "CANARY"})
    repo.git("tag", "--annotate", "--message=CANARY", "withdrawn")
    assert check() > first
    repo.git("tag", "--delete", "withdrawn")
    repo.git("rm", "key")
    repo.git("commit", "--amend", "--allow-empty", "--message=without the key")
    assert check() > first
    repo.git("reset", "--hard", "v1")
    repo.commit({"other": "branch"})
    assert check() & first
    for number in range(12):
        repo.commit({"f.py": f"x={number}\n"})
        assert len(check()) <= 12


def test_a_queued_task_gets_its_own_history_and_none_of_a_later_one(daemon):
    queued = daemon.submit()
    daemon.repo.commit({"later": "CANARY"})
    daemon.check_out(daemon.submit())
    assert daemon.check_out(queued).git("fsck", "--unreachable") == ""


def test_what_one_login_fetched_is_closed_to_a_task_without_it(checkout, repo, served):
    with HttpServer(served) as server:
        url = f"{server.url}/team/r.git"
        checkout(url, GitSettings(hosts=(GitHost(server.url, USER, PASSWORD),)), commit=repo.head)
        for hosts in ((), (GitHost(server.url, USER, "a guess"),)):
            with pytest.raises(PrepareFailed, match="cannot fetch"):
                checkout(url, GitSettings(hosts=hosts, lfs=False), commit=repo.head)


@pytest.mark.parametrize("name", ["two\nlines", ".git/within", 'a:b "c" \\'])
def test_the_state_folder_may_have_any_path(tmp_path, repo, name):
    (root := tmp_path / name).mkdir(parents=True)
    daemon = Daemon(checkouts := Checkouts(root), repo)
    daemon.assert_right(queued := daemon.submit())
    assert_same(checkouts(repo.path), repo)
    for pack in daemon.store.glob("objects/pack/*.idx"):
        damage(pack, "emptied")
    daemon.assert_right(queued)


def test_a_repository_whose_path_has_a_line_break_is_not_taken_for_another(tmp_path):
    (tmp_path / "two").mkdir()
    with pytest.raises(InvalidSpec, match="line break"):
        find_project(Repo(tmp_path / "two\nlines", {"f.py": ""}).path, os.environ)
