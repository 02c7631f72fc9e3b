"""Patches as git really writes them under users' settings, and as ClearML's SDK does."""

import os

import pytest

from task_agent.model.errors import PrepareFailed, TaskAgentError
from task_agent.model.git_settings import GitSettings
from tests.rigs.git import Repo

IMAGE = b"\x89PNG\0\1\2"
SDK_REQUIREMENT = (
    b"diff --git a/requirements.txt b/requirements.txt\n--- a/requirements.txt\n+++ b/requirements.txt\n"
    b"@@ -0,0 +1,1 @@\n+clearml\n"
)


def files(repo):
    found = (path for path in repo.path.rglob("*") if ".git" not in path.relative_to(repo.path).parts)
    return {
        str(path.relative_to(repo.path)): (path.read_bytes(), os.access(path, os.X_OK), path.is_symlink())
        for path in found
        if path.is_file()
    }


@pytest.mark.parametrize(
    "setting",
    [
        "diff.context=3",
        "diff.context=0",
        "diff.noprefix=true",
        "diff.mnemonicPrefix=true",
        "diff.renames=copies",
        "diff.suppressBlankEmpty=true",
        "color.ui=always",
        "core.quotePath=false",
    ],
)
def test_every_kind_of_change_arrives_byte_for_byte(checkout, repo, setting):
    before = {"crlf.txt": b"a\r\nb\r\n", "latin.txt": b"caf\xe9\n", "é x.py": "1", "gone.py": "0\n", "i.png": IMAGE}
    repo.commit(before | {"a/old.py": "moved\n" * 9, "run.sh": "true\n", "nested.diff": SDK_REQUIREMENT})
    repo.write({"crlf.txt": b"a\r\nc\r\n", "latin.txt": b"th\xe9 \n", "é x.py": "2", "i.png": IMAGE * 2})
    repo.write({"new/dir/m.py": "new\n", "empty": "", "src/g.py": "a\nb\nC\n\n\n", "nested.diff": ""})
    repo.git("rm", "gone.py")
    repo.git("mv", "a/old.py", "src/moved.py")
    (repo.path / "run.sh").chmod(0o755)
    (repo.path / "link").symlink_to("f.py")
    repo.git("add", "--all")
    code = checkout(repo.path, commit=repo.head, patch=repo.raw("-c", setting, "diff", "--binary", "HEAD"))
    assert files(code) == files(repo)


@pytest.mark.parametrize(
    "saved",
    [
        bytes.strip,
        lambda patch: b"\xef\xbb\xbf" + patch.replace(b"\n", b"\r\n"),
        lambda patch: b"\n" + patch + b"\n\n",
        lambda patch: patch[patch.index(b"--- ") :],
    ],
    ids=["stripped", "windows", "padded", "diff -u"],
)
def test_a_patch_that_went_through_an_editor(checkout, repo, saved):
    repo.write({"src/g.py": "a\nb\nC\n\n\n"})
    assert files(checkout(repo.path, patch=saved(repo.raw("diff")))) == files(repo)


def test_the_sdks_additions(checkout, repo):
    patch = SDK_REQUIREMENT + b"diff --git a/f.py b/f.py\n--- a/f.py\n+++ b/f.py\n@@ -0,0 +1,2 @@\n+init()\n+\n"
    code = checkout(repo.path, patch=patch)
    assert (code.path / "requirements.txt").read_text() == "clearml\n"
    assert (code.path / "f.py").read_text() == "init()\n\nx=1\n"
    repo.commit({"requirements.txt": "numpy\n"})
    assert (checkout(repo.path, patch=patch).path / "requirements.txt").read_text() == "clearml\nnumpy\n"


def test_a_patch_that_does_not_fit_names_file_and_hunk_and_changes_nothing(checkout, repo):
    repo.write({"f.py": "x=2\n"})
    repo.git("add", "f.py")
    repo.write({"f.py": "x=3\n", "src/g.py": "fits\n"})
    with pytest.raises(PrepareFailed, match=rf"(?s)commit {repo.head}.*f\.py: the hunk @@ -1 \+1 @@ does not match"):
        checkout(repo.path, patch=repo.raw("diff"))
    assert Repo(checkout.setup.folder.code).git("status", "--porcelain") == ""


def test_a_patch_that_fits_but_lacks_the_staged_changes(checkout, repo):
    text = "rate=1\n" + "#\n" * 9 + "steps=1\n"
    repo.commit({"f.py": text})
    repo.write({"f.py": text.replace("rate=1", "rate=2")})
    repo.git("add", "f.py")
    repo.write({"f.py": text.replace("=1", "=2")})
    with pytest.raises(PrepareFailed, match=r"f\.py: the patch starts from a version that is in no pushed commit"):
        checkout(repo.path, patch=repo.raw("diff"))
    assert (checkout.setup.folder.code / "f.py").read_text() == text


def test_a_patch_goes_along_when_a_task_is_moved_to_a_later_commit(checkout, repo):
    text = "rate=1\n" + "#\n" * 9 + "steps=1\n"
    repo.commit({"f.py": text})
    repo.write({"f.py": text.replace("rate=1", "rate=2")})
    patch = repo.raw("diff")
    repo.commit({"f.py": text.replace("steps=1", "steps=2")})
    assert (checkout(repo.path, patch=patch).path / "f.py").read_text() == text.replace("=1", "=2")


def test_a_patch_of_one_folder_is_refused_since_it_omits_the_others(checkout, repo):
    repo.write({"f.py": "x=2\n", "src/g.py": "changed\n"})
    with pytest.raises(PrepareFailed, match=r"g\.py: not in this commit") as refusal:
        checkout(repo.path, patch=repo.raw("-C", "src", "-c", "diff.relative=true", "diff"))
    assert "diff.relative" in refusal.value.hint


def test_an_edit_to_a_file_that_the_commit_lacks(checkout, repo):
    pushed = repo.head
    repo.commit({"later.py": "1\n"})
    repo.write({"later.py": "1\n2\n"})
    with pytest.raises(PrepareFailed, match=rf"(?s){pushed}.*later\.py: not in this commit"):
        checkout(repo.path, commit=pushed, patch=repo.raw("diff"))
    assert not (checkout.setup.folder.code / "later.py").exists()


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (b"first.py --- Python\n 1 import os\n", "not a patch; they begin 'first.py --- Python'"),
        (b"# WARNING! git diff too large to store, clear this section", "too large"),
        (b"diff --cc f.py\nindex 1,2..0\n@@@ -1,1 -1,1 +1,5 @@@\n", "'f.py' had a merge conflict"),
        (b"Submodule lib 1234567...89abcde (commits not present)\n", "'lib' had changes"),
        (b"diff --git a/f.py b/f.py\n--- a/f.py\n+++ b/f.py\n@@ -1 +1,9 @@\n-x=1\n+cut sh", "corrupt patch"),
        (b"diff --git \n", "do not fit"),
    ],
)
def test_what_cannot_be_applied_is_never_skipped(checkout, repo, patch, message):
    with pytest.raises(PrepareFailed, match=message):
        checkout(repo.path, patch=patch)


def test_binary_changes_that_the_patch_only_names(checkout, repo):
    repo.commit({"logo é.png": IMAGE, "old.png": IMAGE * 3})
    repo.write({"f.py": "x=2\n"})
    (repo.path / "old.png").unlink()
    assert files(checkout(repo.path, patch=repo.raw("diff"))) == files(repo)
    repo.write({"logo é.png": IMAGE * 2})
    with pytest.raises(PrepareFailed, match=r"without holding them: logo é\.png"):
        checkout(repo.path, patch=repo.raw("diff"))
    code = checkout(repo.path, GitSettings(skip_binary_changes=True), patch=repo.raw("diff"))
    assert (code.path / "f.py").read_text() == "x=2\n"
    assert "logo é.png" in checkout.setup.facts.substitutions[0]


@pytest.mark.parametrize("path", ["../output/{}", "out/{}", ".git/{}"])
def test_a_patch_stays_within_the_files_of_the_checkout(checkout, repo, tmp_path, path):
    (repo.path / "out").symlink_to(tmp_path)
    (tmp_path / "config").touch()
    repo.commit({})
    new, old = path.format("new"), path.format("config")
    creation = SDK_REQUIREMENT.replace(b"requirements.txt", new.encode())
    deletion = f"diff --git a/{old} b/{old}\ndeleted file mode 100644\nBinary files a/{old} and /dev/null differ\n"
    for patch in (creation, deletion.encode()):
        with pytest.raises(TaskAgentError):
            checkout(repo.path, patch=patch)
        assert not (checkout.setup.folder.code / new).exists()
    assert (tmp_path / "config").exists()


@pytest.fixture
def library(repo, served):
    """The submodule in the user's repository, moved on to a newer commit."""
    upstream = Repo(served / "team/lib.git", {"l.py": "1\n"})
    repo.add_submodule("lib", upstream, "../lib.git")
    upstream.commit({"l.py": "2\n", "added.py": "new\n"})
    library = Repo(repo.path / "lib")
    library.git("pull")
    return library


@pytest.mark.parametrize("form", ["short", "diff"])
def test_a_moved_submodule_pointer(checkout, repo, library, form):
    assert files(checkout(repo.path, patch=repo.raw("diff", f"--submodule={form}", "HEAD"))) == files(repo)


def test_edits_within_a_submodule(checkout, repo, library):
    library.write({"l.py": "3\n"})
    repo.write({"f.py": "x=2\n", "src/g.py": ""})
    assert files(checkout(repo.path, patch=repo.raw("diff", "--submodule=diff", "HEAD"))) == files(repo)
    for form in ("short", "log"):
        with pytest.raises(PrepareFailed, match="'lib' had changes that the task's patch does not hold"):
            checkout(repo.path, patch=repo.raw("diff", f"--submodule={form}", "HEAD"))


def test_line_end_rules_of_the_repository(checkout, repo):
    repo.commit({".gitattributes": "*.bat text eol=crlf\n", "a.bat": b"a\r\nb\r\n"})
    repo.write({"a.bat": b"a\r\nc\r\n"})
    assert files(checkout(repo.path, patch=repo.raw("diff"))) == files(repo)
