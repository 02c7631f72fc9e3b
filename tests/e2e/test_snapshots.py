"""What a task gets of the submitter's folder."""

import os
import shutil
import subprocess
import sys

import pytest

LIST = ("--", "sh", "-c", "find . -name .git -prune -o ! -type d -print | sort")


@pytest.fixture
def git(agent):
    def git(*args, cwd=agent.project):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "protocol.file.allow=always"]
        return subprocess.check_output(["git", *identity, *args], cwd=cwd, env=agent.env, text=True)

    git("init", "-qb", "work")
    return git


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_work_tree_arrives_with_its_history_edits_and_untracked_files(agent, git):
    for name in ("kept.txt", "edited.txt", "deleted.txt", "src/ignored but tracked.log"):
        agent.write(name, "1\n")
    agent.write(".gitignore", "*.log\ndata/\n")
    agent.write(".gitattributes", "*.txt text eol=lf\n")
    git("add", "-f", ".")
    git("commit", "-qm", "first")
    git("tag", "-am", "release", "v1.0")
    git("commit", "-qm", "unpushed", "--allow-empty")
    git("remote", "add", "origin", "https://me:CANARY123456@git.example/r.git")
    agent.write("edited.txt", "2\n")
    git("add", "edited.txt")
    agent.write("edited.txt", b"caf\xe9\r\n")
    (agent.project / "deleted.txt").unlink()
    agent.write("src/né w.py", "")
    agent.write("data/big.bin", "data")
    agent.write(".venv/pyvenv.cfg", "")
    (agent.project / "checkpoints").mkdir()
    before = contents(agent.project)

    expected = ["./.gitattributes", "./.gitignore", "./edited.txt", "./kept.txt", "./src/ignored but tracked.log"]
    assert agent("run", *LIST).stdout.splitlines() == [*expected, "./src/né w.py"]
    script = "od -An -tx1 ../edited.txt; git describe; git branch --show-current; git remote get-url origin; "
    script += "git fsck --no-dangling; git diff --name-status 2>/dev/null; ls -d ../checkpoints; cat ../data/big.bin"
    done = agent("run", "--", "sh", "-c", script, cwd=agent.project / "src", code=1)
    assert contents(agent.project) == before
    assert done.stdout.splitlines()[:-1] == [
        " 63 61 66 e9 0d 0a",
        git("describe").strip(),
        "work",
        "https://git.example/r.git",
        "D\tdeleted.txt",
        "M\tedited.txt",
        "../checkpoints",
    ]
    assert "(data/)" in done.stderr
    assert "--link" in done.stderr
    assert agent("run", "--link", "data", "--", "cat", "data/big.bin").stdout == "data"
    agent("rm", 3)
    assert (agent.project / "data/big.bin").exists()


def test_later_snapshots_follow_every_kind_of_change(agent, git):
    def run():
        return agent("run", "--", "sh", "-c", "grep -r . --exclude-dir=.git | sort; git log --format=%s").stdout.split()

    agent.write("a", "1")
    git("add", ".")
    git("commit", "-qm", "one")
    assert run() == ["a:1", "one"]
    agent.write("a", "2")
    agent.write("b", "x")
    assert run() == ["a:2", "b:x", "one"]
    (agent.project / "b").unlink()
    agent.write("b/c", "y")
    git("commit", "-qam", "two")
    assert run() == ["a:2", "b/c:y", "two", "one"]
    git("commit", "-q", "--amend", "-m", "other")
    git("reflog", "expire", "--expire=now", "--all")
    git("gc", "-q", "--prune=now")
    agent.write(".git/info/exclude", "b/")
    assert run() == ["a:2", "other", "one"]
    shutil.rmtree(agent.state / "internal/snapshots")
    assert run() == ["a:2", "other", "one"]


def test_a_task_cannot_dig_up_what_only_another_snapshot_held(agent, git):
    agent.write("train.py", "CANARY-committed\n")
    git("add", ".")
    git("commit", "-qm", "one")
    agent.write(".env", "CANARY-ignored-since\n")
    agent.write("key", "CANARY-deleted-since\n")
    agent("run", "true")
    agent.write(".gitignore", ".env\n")
    (agent.project / "key").unlink()
    script = "git fsck --no-dangling && git cat-file --batch-all-objects --batch | grep -ao 'CANARY.*'"
    assert agent("run", "--", "sh", "-c", script).stdout.split() == ["CANARY-committed"]


def test_files_that_were_sent_before_are_not_trusted_once_they_move_or_change(agent):
    def run():
        return agent("run", "--", "sh", "-c", "grep -R . | sort; find . -type f -perm -100").stdout.split()

    for name, text in (("a/f", "1"), ("b/f", "2"), ("c/f", "3"), ("tool", "4")):
        os.utime(agent.write(name, text), (1, 1))
    assert run() == ["a/f:1", "b/f:2", "c/f:3", "tool:4"]
    subprocess.run("mv a x; mv b a; mv x b; rm -r c; ln -s a c; chmod +x tool", shell=True, cwd=agent.project)
    assert run() == run() == ["a/f:2", "b/f:1", "c/f:2", "tool:4", "./tool"]
    for index in agent.state.glob("cache/submits/*/index-*"):
        index.write_text("damaged")
    assert run() == ["a/f:2", "b/f:1", "c/f:2", "tool:4", "./tool"]


def test_quick_edits_that_keep_size_and_time_all_arrive(agent):
    agent("daemon", "--detached")
    ids = []
    for rate in "12345":  # as `cp -p` of files that a script has made
        os.utime(agent.write("rate", rate), (1, 1))
        ids.append(agent.submit("cat", "rate"))
    agent("wait", *ids)
    assert "".join(map(agent.log, ids)) == "12345"


def test_a_file_that_vanished_during_one_snapshot_is_in_the_next(agent):
    agent("daemon", "--detached")
    (wrapper := agent.home / "git").write_text(
        f'#!/bin/sh\ncase "$*" in *update-index*) rm -f flicker ;; esac\nexec {shutil.which("git")} "$@"\n'
    )
    wrapper.chmod(0o755)
    agent.write("flicker", "here")
    assert agent("run", *LIST, env={**agent.env, "PATH": f"{agent.home}:{agent.env['PATH']}"}).stdout == ""
    agent.write("flicker", "here")
    assert agent("run", *LIST).stdout == "./flicker\n"


def test_an_ignored_script_that_links_out_of_the_project_runs(agent):
    agent.write(".gitignore", "mine.py\n")
    (agent.root / "shared.py").write_text("print('ran')")
    (agent.project / "mine.py").symlink_to("../shared.py")
    assert agent("run", "mine.py").stdout == "ran\n"


def test_submodules_shallow_clones_and_repositories_with_no_commit(agent, git):
    agent.write("lib.py", "")
    assert agent("run", *LIST).stdout.split() == ["./lib.py"]
    git("add", ".")
    git("commit", "-qm", "one")
    git("commit", "-qm", "two", "--allow-empty")
    clone = agent.root / "clone"
    git("clone", "-q", "--depth=1", f"file://{agent.project}", clone)
    git("submodule", "add", "-q", str(agent.project), "vendor", cwd=clone)
    (clone / "vendor/new.py").touch()
    assert agent("run", *LIST, cwd=clone).stdout.split() == [
        "./.gitmodules",
        "./lib.py",
        "./vendor/lib.py",
        "./vendor/new.py",
    ]
    assert agent("run", "--", "git", "log", "--format=%s", cwd=clone).stdout == "two\n"


def test_a_plain_folder_and_a_home_folder(agent):
    agent.write(".gitignore", "secret.py\n")
    agent.write("secret.py", "print('named, so taken')")
    agent.write("__pycache__/x.pyc", "")
    (agent.root / "beside").write_text("outside")
    (agent.project / "link").symlink_to("../beside")
    assert agent("run", "--", "sh", "-c", "ls -A; cat link").stdout.split() == [".gitignore", "link", "outside"]
    assert agent("run", agent.project / "secret.py").stdout == "named, so taken\n"
    (agent.home / ".ssh").mkdir()
    (agent.home / ".ssh/id").touch()
    (agent.home / "train.py").touch()
    assert agent("run", *LIST, cwd=agent.home).stdout.split() == ["./train.py"]


def test_links_lead_where_they_did_but_never_round_the_snapshot(agent, git):
    agent.write("data/README", "tracked")
    git("add", ".")
    shutil.move(agent.project / "data", agent.root / "mounted")
    (agent.project / "data").symlink_to(agent.root / "mounted")
    (agent.project / "current").symlink_to(config := agent.write("configs/a", " old"))
    agent("daemon", "--detached")
    agent("drain")
    task = agent.submit("--", "cat", "data/README", "current")
    config.write_text(" new")
    agent("resume")
    agent("wait", task)
    assert agent.log(task) == "tracked old"


def test_in_place_runs_in_the_folder_and_rm_leaves_it(agent):
    assert f"it ran in place, in {agent.project}" in agent("run", "--in-place", "--", "touch", "made").stderr
    agent("rm", 1)
    assert (agent.project / "made").exists()


def test_a_project_over_the_limit_is_refused_with_its_largest_part(agent):
    with agent.write("images/all.bin", "").open("r+b") as sparse:
        sparse.truncate(3 << 30)
    assert "the largest parts are images" in agent("submit", "true", code=1).stderr
    agent("run", "--link", "images", "--", "test", "-e", "images/all.bin")


def test_an_editable_install_in_the_activated_environment_does_not_lead_back_to_the_project(agent):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := agent.root / "venv"], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "__editable__.mine-1.pth").write_text(f"{agent.project}/src\n")
    agent.write("src/mine.py", "print('old')")
    agent("daemon", "--detached")
    agent("drain")
    task = agent("submit", "-m", "mine", env={**agent.env, "VIRTUAL_ENV": str(venv)}).stdout.strip()
    agent.write("src/mine.py", "print('new')")
    agent("resume")
    agent("wait", task)
    assert agent.log(task) == "old\n"


def test_a_link_never_silently_replaces_other_data(agent):
    agent.write("data/own", "")
    (agent.root / "data").mkdir()
    assert "would take the place of" in agent("submit", "--link", "../data", "true", code=1).stderr
