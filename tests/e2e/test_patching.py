"""What a task does to the packages that it shares reaches no other task."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from task_agent.node.disk.files import remove_tree, walk
from tests.rigs.environments import user_environment
from tests.rigs.power import private_mounts, run
from tests.support.agent import Agent
from tests.support.installing import command_for
from tests.support.rigs import needs
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel

UID = 48213
AS_USER = ["setpriv", f"--reuid={UID}", f"--regid={UID}"]
# uv keeps a second link to each file of 4 KiB or more, by its hash.
MODULES = {
    f"{name}.py": "#" * 5000 + "\nVERSION = 'right'\n" for name in ("appended", "rewritten", "deleted", "cached")
}
PATCH = """
import importlib.util, os, pathlib, py_compile
site = pathlib.Path(importlib.util.find_spec("appended").origin).parent
for path in (site, *site.glob("*.py"), *site.glob("__pycache__")):
    path.chmod(0o755)
text = "VERSION = 'PATCHED'\\n"
with open(site / "appended.py", "a") as file:
    file.write(text)
(site / "new").write_text(text)
(site / "new").replace(site / "rewritten.py")
(site / "deleted.py").unlink()
(site / "added.pth").write_text("import os; os.environ['PTH'] = 'PATCHED'")
unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
bytecode = importlib.util.cache_from_source(site / "cached.py")
py_compile.compile(site / "rewritten.py", bytecode, invalidation_mode=unchecked)
"""
SHOW = """
import importlib.util, os
names = [name for name in ("appended", "rewritten", "deleted", "cached") if importlib.util.find_spec(name)]
print(*(__import__(name).VERSION for name in names), os.environ.get("PTH", "right"))
"""
RIGHT, PATCHED = "right right right right right\n", "PATCHED PATCHED PATCHED PATCHED\n"


def furnish(agent, queue=""):
    build_wheel(agent.wheels, "toy", files=MODULES)
    build_wheel(agent.wheels, "more")
    agent.write("patch.py", PATCH)
    agent.write("show.py", SHOW)
    agent.queue("default", f"slots = 4\n{queue}")


def start(agent, script, package="toy"):
    """Start a task that runs `script`, waits for `finish`, and then shows what it imports."""
    waits = f'{script}; echo ready >&2; until [ -e "$0/go-$TASK_AGENT_TASK_ID" ]; do sleep 0.02; done; python show.py'
    task = agent.submit(f"--package={package}", "--", "sh", "-ec", waits, agent.root)
    wait_for(lambda: "ready" in agent.log(task) or agent.show(task)["state"] == "failed", "the task to be ready")
    return task


def finish(agent, task):
    (agent.root / f"go-{task}").touch()
    assert agent.wait(task)["state"] == "completed", agent.log(task)
    return agent.log(task).removeprefix("ready\n")


def patched_files(folder):
    files = (Path(entry.path) for entry in walk(folder) if entry.is_file())
    return [file for file in files if b"PATCHED" in file.read_bytes() and "submits" not in file.parts]


def check_that_patches_stay_private(agent):
    bystander = start(agent, "true")
    patcher = start(agent, "python patch.py")
    assert patched_files(agent.state / "cache") == []
    assert finish(agent, bystander) == RIGHT
    assert agent("run", "--package=toy", "--package=more", "show.py").stdout == RIGHT
    assert finish(agent, patcher) == PATCHED
    later = agent("run", "--package=toy", "show.py")
    assert (later.stdout, "reusing the environment" in later.stderr) == (RIGHT, True)
    assert [file for file in patched_files(agent.state / "tasks") if file.name == "appended.py"]


@pytest.fixture
def ordinary_agent():
    needs("setpriv", root=True)
    root = Path(tempfile.mkdtemp(prefix="patching-"))  # pytest's own folders are closed to other users
    root.chmod(0o755)
    as_user = [*AS_USER, "--clear-groups"]
    with Agent(root / "agent", as_user, command_for(as_user, root / "venv")) as agent:
        os.chown(agent.root, UID, UID)
        os.chown(agent.home, UID, UID)
        os.chown(agent.project, UID, UID)
        yield agent
    remove_tree(root)


def test_roots_patches_stay_its_own(tmp_path):
    needs(root=True)
    with Agent(tmp_path / "a,b") as agent:
        furnish(agent)
        check_that_patches_stay_private(agent)
        vandal = agent("run", "--", "sh", "-c", 'rm -rf "$TASK_AGENT_CACHE_DIR"/uv/*', code=1)
        assert "Read-only file system" in vandal.stdout


def test_an_ordinary_users_patches_stay_its_own(ordinary_agent):
    if subprocess.run([*ordinary_agent.prefix, "unshare", "-Urm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    furnish(ordinary_agent, "packages.private_view = always")
    check_that_patches_stay_private(ordinary_agent)


def test_an_environment_of_the_users_own_is_not_patched(agent):
    needs(root=True)
    own = agent.root / "own"
    furnish(agent, f'venv.base = "{own}"')
    user_environment(own, *agent.wheels.glob("toy-*"))
    check_that_patches_stay_private(agent)
    assert patched_files(own) == []
    wait_for(lambda: list(own.glob("lib/*/site-packages/__pycache__/cached.*.pyc")), "bytecode for later tasks")


def test_with_no_view_a_patch_reaches_no_later_task_and_no_cache(ordinary_agent):
    agent = ordinary_agent
    agent.prefix = [*AS_USER, "--groups=48214"]  # which a user namespace would hide
    furnish(agent)
    assert agent("run", "--package=toy", "--", "id", "-G").stdout == f"{UID} 48214\n"
    patcher = start(agent, "python patch.py")
    for packages in (["--package=toy"], ["--package=toy", "--package=more"]):
        assert agent("run", *packages, "show.py").stdout == RIGHT
    assert finish(agent, patcher) == PATCHED
    assert "files of the shared environment changed while this task used it" in agent("logs", patcher).stderr
    assert patched_files(agent.state / "cache") == []


def test_a_task_sees_what_is_mounted_later_and_mounts_nothing_for_others(agent):
    needs("mount", root=True)
    furnish(agent)
    (data := agent.root / "data").mkdir()
    with private_mounts():
        run("mount", "--make-rshared", "/")  # within this namespace, as systemd does for the machine
        try:
            script = f"echo ready; until [ -e {data}/there ]; do sleep 0.02; done"
            task = agent.submit("--", "sh", "-c", script)
            agent.wait_for_output(task, "ready")
            assert str(agent.state) not in Path("/proc/thread-self/mounts").read_text()
            run("mount", "-t", "tmpfs", "none", data)
            (data / "there").touch()
            assert agent.wait(task)["state"] == "completed"
        finally:
            agent.kill_all()


def test_a_task_that_closes_its_folders_fails_no_other_setup(ordinary_agent):
    agent = ordinary_agent
    furnish(agent)
    closes = 'chmod 000 "$TASK_AGENT_ATTEMPT_DIR" ..; touch "$0"; exec sleep 300'
    agent.submit("--package=toy", "--", "sh", "-c", closes, agent.root / "closed")
    wait_for((agent.root / "closed").exists, "the folders to be closed")
    assert agent("run", "--package=toy", "show.py").stdout == RIGHT
    assert agent("run", "--package=toy", "--package=more", "show.py").stdout == RIGHT
    min(agent.state.glob("cache/uv/*/archive-v*/*")).chmod(0)
    agent("cache", "prune")
    assert [entry["in_use"] for entry in agent.json("cache") if entry["kind"] == "envs"] == [True]
