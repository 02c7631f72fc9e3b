"""The in-task hook under old, middle and newest SDKs, and under one whose internals it does not know."""

import os
import shutil

import pytest

from tests.e2e.test_clearml_sdk import ATTACH, HELD_UPLOADS, INIT, WAIT
from tests.rigs.clearml import SDK, isolated_server, sdk_tools
from tests.support.agent import Agent
from tests.support.rigs import cached, conda_tools, python_tools
from tests.support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("clearml-sdk-versions")
# test_clearml_sdk.py tries the newest in depth. 1.1 is the oldest that can tell the agent to publish.
KNOWN = os.environ.get("TASK_AGENT_TEST_CLEARML_SDKS", f"1.1.6 1.14.4 {SDK.partition('==')[2]}").split()
WARNING = "task-agent: the agent does not know the internals of clearml"
WRAPPED_INIT = "\nTask.init = classmethod(lambda cls, *a, _init=Task.init, **k: _init(*a, **k))\n"


def release(version):
    return tuple(map(int, version.split(".")))


def python_with(version):
    """Old SDKs cannot be imported with Python 3.11 or urllib3 2, so they get those of their time."""
    if release(version) >= (1, 11):
        return python_tools("clearml-sdk", f"clearml=={version}") / "bin/python"
    python = conda_tools("python3.7", "python=3.7") / "bin/python"
    return python_tools("clearml-sdk", f"clearml=={version}", "urllib3<2", python=python) / "bin/python"


def refactored_sdk():
    """A folder with the newest SDK as a later release might change it: the same public API, and other internals."""

    def build(folder):
        shutil.copytree(next(sdk_tools().glob("lib/*/site-packages/clearml")), folder / "clearml")
        for file in folder.rglob("*.py"):
            text = file.read_text()
            if "_set_runtime_properties" in text:
                file.write_text(text.replace("_set_runtime_properties", "_store_runtime"))
        with (folder / "clearml/task.py").open("a") as file:
            file.write(WRAPPED_INIT)

    return cached("clearml-refactored", (SDK, WRAPPED_INIT), build)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server, its agent, and for each SDK the fields of a task that uses it. The queues install nothing."""
    bases = {version: f'venv.base = "{python_with(version)}"' for version in KNOWN}
    bases["unknown"] = f'venv.base = "{sdk_tools()}/bin/python", clearml.extra_python_path = ["{refactored_sdk()}"]'
    with isolated_server() as clearml, Agent(tmp_path_factory.mktemp("sdks")) as agent:
        project = clearml.call("projects.create", name=clearml.queue_name, description="")["id"]
        fields = {}
        for number, (version, base) in enumerate(bases.items()):
            name = f"{clearml.queue_name}-{version}"
            fields[version] = {"queue": clearml.create_queue(name), "project": project}
            keys = f'clearml.queue = "{name}", packages.source = none, slots = 3, stop_grace = 1h, {base}'
            clearml.serve(agent, keys, name=f"sdk{number}")
        agent("daemon", "--detached")
        yield clearml, agent, fields


def completing(gate):
    """A script that marks its task completed and published, and then runs on until the gate exists."""
    marks = "task.mark_completed(status_message='converged')\ntask.publish()\nprint('marked', task.status)\n"
    return INIT + ATTACH + marks + f"while not os.path.exists('{gate}'): time.sleep(0.05)\nos._exit(0)\n"


@pytest.mark.parametrize("version", KNOWN)
def test_completion_waits_for_the_script_and_a_stop_for_its_uploads(site, tmp_path, version):
    clearml, agent, fields = site
    completes = clearml.submit(completing(tmp_path / "gate"), **fields[version])
    callback = "if hasattr(task, 'register_abort_callback'): task.register_abort_callback(lambda: print('called'))\n"
    source = INIT + HELD_UPLOADS + ATTACH + callback + "task.upload_artifact('weights', 'model.pt')\n" + WAIT
    aborted = clearml.submit(source, **fields[version], output_dest=clearml.config["api"]["files_server"])

    clearml.wait_for_output(completes, "marked published\n")
    document = clearml.task(completes)
    assert document["status"] == "in_progress"
    assert document["status_message"].startswith("on ")  # which a second `tasks.started` would have erased
    (tmp_path / "gate").touch()
    assert clearml.wait(completes)["status"] == "published"
    assert WARNING not in clearml.log(completes)

    clearml.wait_for_output(aborted, "uploading\n")
    agent("abort", aborted)
    document = clearml.wait(aborted)
    assert (document["status"], agent.wait(aborted)["exit_code"]) == ("stopped", 143)
    assert [clearml.download(each["uri"]) for each in document["execution"]["artifacts"]] == [b"weights"]
    assert ("called\n" in agent.log(aborted)) == (release(version) >= (1, 7))


def test_an_unknown_sdk_runs_with_one_warning_and_completes_only_at_its_end(site, tmp_path):
    clearml, agent, fields = site
    child = "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import clearml'], check=True)\n"
    completes = clearml.submit(child + completing(tmp_path / "gate"), **fields["unknown"])
    fails = clearml.submit(INIT + ATTACH + "task.mark_completed()\nos._exit(3)\n", **fields["unknown"])

    clearml.wait_for_output(completes, "marked published\n")
    assert clearml.status(completes) == "in_progress"
    (tmp_path / "gate").touch()
    wait_for(lambda: clearml.status(completes) == "published")
    assert agent.log(completes).count(WARNING) == 1
    assert clearml.wait(fails)["status"] == "failed"
