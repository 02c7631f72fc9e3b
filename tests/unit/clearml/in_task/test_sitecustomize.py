"""The start-up hook, with made-up SDKs. tests/e2e/test_clearml_sdk_versions.py has the real ones."""

import subprocess
import sys
from pathlib import Path

import pytest

from task_agent.clearml.in_task import launch
from task_agent.clearml.source.sdk_config import HOOKS, copy_in_task_file

OLD_NAMES = """
class Task:
    id, status = "7", "in_progress"
    def get_status(self): return self.status
    def completed(self): self.status = "completed"
    def publish(self): self.status += " and published"
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script under the hook, with `sdk` as the package `clearml`."""
    for name in HOOKS:
        copy_in_task_file(name, tmp_path / "hooks")
    (tmp_path / "clearml").mkdir()

    def run(sdk, script):
        (tmp_path / "clearml/__init__.py").write_text(sdk)
        environment = {"PYTHONPATH": str(tmp_path / "hooks"), "TASK_AGENT_CLEARML_TASK": "7"}
        done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode(), done.stderr.decode()

    return run


@pytest.mark.parametrize("sdk", ["", "Task = None", "class Task: pass"])
def test_an_unrecognisable_sdk_is_left_alone_and_reported_once(run, sdk):
    script = "import importlib.util; importlib.util.find_spec('clearml'); import clearml"
    assert "a status that the script sets shows at once" in run(sdk, script)[1]
    assert run(sdk, script) == ("", "")


def test_an_unknown_sdk_keeps_its_handler_for_sigterm(run):
    sdk = "import signal\ndef init(): signal.signal(signal.SIGTERM, print)"
    assert run(sdk, "import clearml, signal; clearml.init(); print(signal.getsignal(15) is print)")[0] == "True\n"


def test_completion_is_deferred_through_public_methods_alone(run):
    script = "from clearml import Task; t = Task(); t.completed(); print(t.status, t.get_status())"
    assert run(OLD_NAMES, script)[0] == "in_progress completed\n"


def test_reloading_the_sdk_does_not_adapt_it_again(run):
    sdk = f"if 'Task' not in globals(): exec({OLD_NAMES!r})"  # the real one imports it from a submodule
    script = "import clearml, importlib; was = clearml.Task.publish; importlib.reload(clearml)"
    assert run(sdk, f"{script}; print(clearml.Task.publish is was)")[0] == "True\n"


def test_a_publish_that_cannot_be_deferred_is_not_lost(run):
    output, log = run(OLD_NAMES, "from clearml import Task; t = Task(); t.completed(); t.publish(); print(t.status)")
    assert output == "completed and published\n"
    assert "the task is published now" in log


def test_the_start_up_hook_runs_the_environments_own(tmp_path):
    hook = Path(launch.__file__).with_name("sitecustomize.py")
    for folder, text in (("ours", hook.read_text()), ("theirs", "print('theirs')")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / hook.name).write_text(text)
    for path, expected in (("ours:theirs", "theirs\n"), ("ours", "")):
        done = subprocess.run([sys.executable, "-c", ""], cwd=tmp_path, env={"PYTHONPATH": path}, capture_output=True)
        assert (done.stdout.decode(), done.stderr) == (expected, b"")
