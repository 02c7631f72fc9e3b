"""Commits, tags, branches, submodules and the mirror, with repositories on the local disk."""

import shutil

import pytest

from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import GitSettings
from tests.rigs.git import Repo


def test_a_checkout_works_once_its_sources_are_gone(checkout, repo):
    repo.git("tag", "--annotate", "--message=one", "v1")
    commit = repo.commit({"f.py": "x=2\n"})
    code = checkout(repo.path, commit=commit)
    shutil.rmtree(checkout.paths.cache)
    shutil.rmtree(repo.path)
    assert (code.path / "f.py").read_text() == "x=2\n"
    assert checkout.setup.facts.commit == code.head == commit
    assert code.git("status", "--porcelain") == code.git("fsck") == ""
    assert code.git("describe").startswith("v1-1-")
    assert code.git("remote", "get-url", "origin") == str(repo.path)


def test_each_way_to_name_a_revision(checkout, repo):
    first = repo.head
    repo.git("tag", "--annotate", "--message=one", "same")
    repo.git("switch", "--create", "same")
    second = repo.commit({"f.py": "x=2\n"})
    repo.git("branch", "20240101", first)
    repo.git("switch", "--create", "trunk")
    third = repo.commit({"f.py": "x=3\n"})
    for fields, expected in [
        ({"commit": first[:8], "tag": "nothing", "branch": "nothing"}, first),
        ({"commit": f" {second.upper()}\n"}, second),
        ({"commit": second[:5]}, second),
        ({"commit": "trunk"}, third),
        ({"tag": "same", "branch": "trunk"}, first),
        ({"branch": "same"}, second),
        ({"branch": "origin/same"}, second),
        ({"branch": "refs/heads/same"}, second),
        ({"branch": "20240101"}, first),
        ({"branch": "HEAD"}, third),
    ]:
        assert checkout(repo.path, **fields).head == expected, fields
    assert checkout(repo.path).git("branch", "--show-current") == "trunk"


def test_moving_names_are_looked_up_each_time(checkout, repo):
    repo.git("tag", "latest")
    for fields in ({"branch": "main"}, {"tag": "latest"}, {}):
        checkout(repo.path, **fields)
        repo.git("commit", "--amend", f"--message={fields}")
        repo.git("tag", "--force", "latest")
        assert checkout(repo.path, **fields).head == repo.head


def test_a_commit_that_is_on_no_branch(checkout, repo):
    commit = repo.commit({"f.py": "proposed\n"})
    repo.git("update-ref", "refs/pull/1/head", commit)
    repo.git("reset", "--hard", "HEAD~")
    assert checkout(repo.path, commit=commit).head == commit
    assert checkout(repo.path, branch="refs/pull/1/head").head == commit


def test_a_known_commit_needs_no_server(checkout, repo):
    commit = checkout(repo.path).head
    shutil.rmtree(repo.path)
    assert checkout(repo.path, commit=commit).head == commit
    with pytest.raises(PrepareFailed, match="cannot fetch"):
        checkout(repo.path, branch="main")
    assert checkout(repo.path, commit=commit).head == commit


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"commit": "1" * 40}, "push the commit"),
        ({"commit": "1234567"}, "has no commit 1234567"),
        ({"branch": "nothing"}, "has no branch 'nothing'"),
        ({"tag": "--help"}, "has no tag '--help'"),
        ({"branch": "ma*"}, "has no branch"),
        ({"branch": "a\0\x1b[2J"}, "is not the name of a branch"),
    ],
)
def test_a_revision_that_does_not_exist(checkout, repo, fields, message):
    with pytest.raises(PrepareFailed, match=message):
        checkout(repo.path, **fields)


@pytest.mark.parametrize("url", ["", "--help", "ext::true", "ssh://-v/x", "-v:x", "git.test/team/r", "/a\nb", "../r"])
def test_what_is_no_url_is_refused(checkout, url):
    with pytest.raises(PrepareFailed, match="is not the URL of a git repository"):
        checkout(url)


def test_a_password_that_breaks_its_url_is_not_shown(checkout):
    with pytest.raises(PrepareFailed, match=r"^'https://\*+@git.test/r' is not the URL"):
        checkout("https://ada:pass/word@git.test/r")


def test_shallow_and_sha256_repositories(checkout, repo, served):
    repo.commit({"f.py": "x=2\n"})
    repo.git("clone", "--depth=1", f"file://{repo.path}", served / "sh állow")
    assert checkout(served / "sh állow").git("log", "--format=%H") == repo.head
    modern = Repo(served / "modern", {"f.py": ""}, init=["--object-format=sha256"])
    assert checkout(modern.path).git("log", "--format=%H") == modern.head


def test_the_machines_git_settings_do_not_change_the_files(checkout, repo):
    (checkout.home / ".gitconfig").write_text("[core]\nautocrlf = true\n[safe]\nbareRepository = explicit\n")
    checkout.environment["GIT_DIR"] = str(repo.path / ".git")
    assert (checkout(repo.path).path / "f.py").read_bytes() == b"x=1\n"


def overwrite(pattern, change):
    def damage(mirror):
        (file,) = mirror.glob(pattern)
        data = change(file.read_bytes())
        file.chmod(0o644)
        file.write_bytes(data)

    return damage


DAMAGE = {
    "cut pack": overwrite("objects/pack/*.pack", lambda data: data[:100]),
    "changed pack": overwrite("objects/pack/*.pack", lambda data: data[:-40] + bytes(20) + data[-20:]),
    "empty index": overwrite("objects/pack/*.idx", lambda data: b""),
    "refs": overwrite("packed-refs", lambda data: b"\0" * 50),
    "head": overwrite("HEAD", lambda data: b""),
    "config": overwrite("config", lambda data: b"[["),
    "no config": lambda mirror: (mirror / "config").unlink(),
    "no objects": lambda mirror: shutil.rmtree(mirror / "objects"),
    "stale lock": lambda mirror: (mirror / "packed-refs.lock").touch(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("new_commit", [False, True])
def test_a_damaged_mirror_is_repaired_within_the_task(checkout, repo, damage, new_commit):
    checkout(repo.path)
    DAMAGE[damage](next(checkout.paths.cache.glob("git/*/")))
    code = checkout(repo.path, commit=repo.commit({"new": ""}) if new_commit else repo.head)
    assert (code.path / "src/g.py").read_text() == "a\nb\nc\n\n\n"
    assert code.git("status", "--porcelain") == ""


def test_nested_submodules(checkout, repo, served):
    inner, outer = Repo(served / "inner.git", {"i.py": "i\n"}), Repo(served / "team/outer.git", {"o.py": "o\n"})
    outer.add_submodule("deep er", inner, "../../inner.git")
    repo.add_submodule("lib/outer", outer, "../outer.git")
    inner.commit({"i.py": "newer than the pointer\n"})
    code = checkout(repo.path)
    assert (code.path / "lib/outer/deep er/i.py").read_text() == "i\n"
    assert code.git("status", "--porcelain") == ""
    assert [line[:1] for line in code.raw("submodule", "status", "--recursive").splitlines()] == [b" ", b" "]


def test_a_submodule_that_cannot_be_had_fails_the_task_unless_it_is_left_out(checkout, repo, served):
    repo.add_submodule("lib", Repo(served / "lib", {"l.py": ""}), "../gone.git")
    with pytest.raises(PrepareFailed, match=r"cannot fetch .*team/gone\.git"):
        checkout(repo.path)
    assert not any((checkout(repo.path, GitSettings(submodules=False)).path / "lib").iterdir())
    repo.git("config", "--file=.gitmodules", "submodule.lib.update", "none")
    assert checkout(repo.path, commit=repo.commit({})).head == repo.head
