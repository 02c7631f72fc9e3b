"""The shell code that runs setup scripts, in each shell that images have."""

import subprocess

import pytest

from task_agent_backends.images.setup_scripts import script_files


@pytest.fixture(params=["sh", "bash"])
def run(request, tmp_path):
    def run(*scripts):
        (folder := tmp_path / "it's here").mkdir()
        (folder / "profile").write_text("export A=$A.")
        for name, text in script_files(str(folder), "/", scripts, 'echo "$A $PWD"; exit 7').items():
            (folder / name).write_bytes(text)
        environment = {"PATH": "/usr/bin:/bin", "BASH_ENV": str(folder / "profile")}
        done = subprocess.run([request.param, folder / "run.sh"], env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout.removeprefix(".")

    return run


def test_each_script_may_end_with_exit_0(run):
    scripts = ("export A=${A}1; cd /tmp; exit 0; A=", "A=${A}2", "set -u; A=${A}3; true && exit; A=")
    assert run(*scripts) == (7, "123 /\n")


def test_a_failure_after_exit_0_ends_the_run(run):
    assert run("exit 0", "(exit 3); echo unreached", "echo unreached") == (3, "")


def test_scripts_share_their_functions(run):
    assert run("mark() { export A=marked; }", "mark") == (7, "marked /\n")
