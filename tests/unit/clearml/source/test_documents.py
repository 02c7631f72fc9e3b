import hashlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.in_task import launch
from task_agent.clearml.source.documents import OVERSIZED, read_document
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Command, ContainerRequest, InPlace, Provenance, Repository, Requirements

URL = "https://git.test/demo.git"
PATCH = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-1\n+2"
INJECTION = f"try: from allegroai import Task\nexcept ImportError: from clearml import Task\n{launch.INJECTED.decode()}"


def read(task=None, options=None, **script):
    document = {"name": "test", "script": {"repository": URL, "entry_point": "a.py", **script}, **(task or {})}
    return read_document(document, options or ClearmlOptions(), Path("/launch.py"), lambda url, limit: url.encode())


@pytest.mark.parametrize(
    ("script", "argv", "workdir"),
    [
        ({"working_dir": "src/", "entry_point": "train.py"}, ["train.py"], "src"),
        ({"entry_point": "train.py:src"}, ["train.py"], "src"),
        ({"entry_point": "my train.py"}, ["my train.py"], "."),
        ({"entry_point": "it's.py"}, ["it's.py"], "."),
        ({"entry_point": "train.py --base 'a b.py' --url h:1"}, ["train.py", "--base", "a b.py", "--url", "h:1"], "."),
        ({"entry_point": "train.py --base b.py"}, ["train.py", "--base", "b.py"], "."),
        ({"entry_point": '-m a.b.c --name "x y"'}, ["-m", "a.b.c", "--name", "x y"], "."),
        ({"entry_point": "-m a $HOME"}, ["/launch.py", "-m", "a", "$HOME"], "."),
        ({"entry_point": "-i.py"}, ["./-i.py"], "."),
        ({"entry_point": "n.ipynb"}, ["/launch.py", "n.ipynb"], "."),
        ({"binary": "/bin/bash", "entry_point": "run.sh '$(id)'"}, ["bash", "run.sh", "$(id)"], "."),
        ({"binary": "sh", "entry_point": "-c echo 'a  b'; ls"}, ["sh", "-c", "echo 'a  b'; ls"], "."),
        ({"binary": "sh", "entry_point": '-c "echo a; ls"'}, ["sh", "-c", "echo a; ls"], "."),
    ],
)
def test_entry_points(script, argv, workdir):
    spec = read(**script)
    assert ([*filter(None, [spec.command.launcher]), *spec.command.args], spec.workdir) == (argv, workdir)
    assert spec.command.args[0] != "/launch.py"  # build scripts and the search for requirements.txt go by this
    assert spec.command.kind == ("program" if "binary" in script else "python")


def test_code():
    assert read(branch="main", tag=None, diff=PATCH).code == Repository(URL, "", "", "main", f"{PATCH}\n".encode())
    assert read(diff="pass", working_dir="src").files == {"src/a.py": b"pass"}
    alone = read(repository="", diff="pass", working_dir="/home/me", entry_point="/home/me/a.py")
    assert (alone.code, alone.files, alone.command.args, alone.workdir) == (None, {"a.py": b"pass"}, ("a.py",), ".")
    assert read(repository="", diff="pass", entry_point="").files == {"untitled.py": b"pass"}
    assert read(repository="", diff="pass", entry_point="-m m", working_dir=".:m.py").files == {"m.py": b"pass"}
    assert read(options=ClearmlOptions(code_folder="/app"), diff=PATCH).code == InPlace("/app")


def test_python_path_holds_the_working_folder_and_the_scripts():
    script = {"working_dir": "src", "entry_point": "tools/a.py"}
    assert read(**script).python_path == ("src", "src/tools")
    options = ClearmlOptions(root_python_path=True, extra_python_path=("/opt/lib",))
    assert read(options=options, **script).python_path == (".", "/opt/lib")


def test_requirements_containers_and_variables():
    lists = {"pip": ["a==1", "b==2"], "org_pip": "# comment\n", "conda": " \n"}
    spec = read(binary="/usr/bin/python3.12", requirements=lists)
    assert spec.requirements == Requirements(
        python="3.12", recorded="a==1\nb==2", original="# comment\n", provenance=Provenance.PRESUMED_FROZEN
    )
    assert read(binary="python3", requirements={"pip": ""}).requirements == Requirements()
    task = {"container": {"image": "python:3.11 ", "arguments": "-e 'A=b c'", "setup_shell_script": "a\nb"}}
    assert read(task).container == ContainerRequest("python:3.11", ("-e", "A=b c"), "a\nb")
    task = {"hyperparams": {"Environment": {"SEED": {"value": "1"}}}}
    assert read(task).environment == {}
    assert read(task, ClearmlOptions(task_environment=True)).environment == {"SEED": "1"}


def test_an_oversized_diff_comes_from_its_artifact():
    artifact = {"key": "auxiliary_git_diff", "uri": PATCH, "hash": hashlib.sha256(PATCH.encode()).hexdigest()}
    assert read({"execution": {"artifacts": [artifact]}}, diff=OVERSIZED).code.patch == f"{PATCH}\n".encode()
    with pytest.raises(InvalidSpec, match="hash differs"):
        read({"execution": {"artifacts": [{**artifact, "hash": "0"}]}}, diff=OVERSIZED)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"diff": OVERSIZED}, "lacks the artifact auxiliary_git_diff"),
        ({"diff": "first.py --- Python\n 1 import os\n"}, "not a patch"),
        ({"diff": PATCH, "repository": ""}, "no repository"),
        ({"working_dir": "../.."}, "outside"),
        ({"working_dir": "/etc"}, "outside"),
        ({"entry_point": "../a.py", "diff": "pass"}, "outside"),
        ({"entry_point": "-m a 'b"}, "No closing quotation"),
        ({"entry_point": "a\0.py"}, "NUL"),
        ({"entry_point": ""}, "no entry point"),
        ({"requirements": {"pip": {"a": 1}}}, r"malformed.*script\.requirements\.pip"),
    ],
)
def test_a_document_that_cannot_run_is_refused_with_the_reason(script, message):
    with pytest.raises(InvalidSpec, match=message):
        read(**script)


WORDS = ["-m", "-c", " ", "'", '"', "\\", ":", "/", "..", ".", "a", ".py", "$", "\n", "diff ", "bash", "-"]
TEXT = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
FIELDS = st.sampled_from(["binary", "repository", "working_dir", "entry_point", "diff", "requirements"])


@given(st.dictionaries(FIELDS, TEXT | TEXT | st.none() | st.integers()))
def test_any_document_is_read_or_refused(script):
    try:
        spec = read(**script)
    except InvalidSpec:
        return
    assert all(Path("/root", path).resolve().is_relative_to("/root") for path in (spec.workdir, *spec.files))


def test_the_sdks_injected_lines_above_future_imports_need_the_launcher():
    source = INJECTION + "from __future__ import annotations\n"
    assert read(repository="", diff=source).command == Command("python", ("a.py",), "/launch.py")
