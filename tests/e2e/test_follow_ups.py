"""A task that submits another, and ends before that one starts."""

import subprocess
import sys

import pytest

from tests.rigs.environments import user_environment
from tests.support.wheels import build_wheel

PARENT = """
import os, subprocess, sys
def submit(*arguments):
    command = [{command!r}, "submit", "--after", os.environ["TASK_AGENT_TASK_ID"], *arguments]
    subprocess.run(command, stderr=subprocess.STDOUT)
"""


@pytest.fixture
def follow_ups(agent):
    """Runs a parent with these calls of `submit`. Returns each follow-up's log, or the refusal."""
    agent.write("child.py", "import toy\nprint(toy.VERSION)")
    build_wheel(agent.wheels, "toy", "1.0")
    build_wheel(agent.wheels, "toy", "2.0")

    def log(task):
        agent("wait", task, code=None)
        assert agent.show(task)["state"] == "completed", agent.show(task)["message"]
        return agent.log(task).strip()

    def run(calls, *options):
        agent.write("parent.py", PARENT.format(command=str(agent.command)) + calls)
        lines = agent("run", *options, "parent.py").stdout.splitlines()
        return [log(line) if line.isdigit() else line for line in lines]

    return run


def test_a_follow_up_gets_its_parents_packages_unless_it_has_a_list(agent, follow_ups):
    for name, line in ("old", "toy<2"), ("new", "toy"):
        (agent.root / f"{name}.txt").write_text(line)
    calls = f"""
submit("child.py")
submit(sys.executable, os.path.abspath("child.py"))
submit("--", sys.executable, "-m", "child")
submit("--requirements", "{agent.root}/new.txt", "child.py")
"""
    assert follow_ups(calls, "--requirements", agent.root / "old.txt") == ["1.0", "1.0", "1.0", "2.0"]


def test_a_follow_up_gets_the_users_environment_and_its_own_copy_of_the_project(agent, follow_ups):
    python = user_environment(agent.root / "mine", agent.wheels / "toy-1.0-py3-none-any.whl")
    site = subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True).strip()
    with open(f"{site}/editable.pth", "w") as file:
        file.write(str(agent.project / "src"))
    agent.env["VIRTUAL_ENV"] = str(agent.root / "mine")
    agent.write("src/own.py", "STATE = 'submitted'")
    agent.write("child.py", "import own, toy\nprint(toy.VERSION, own.STATE)")
    calls = f"open('{agent.project}/src/own.py', 'w').write('STATE = 0')\nsubmit('child.py')"
    assert follow_ups(calls) == ["1.0 submitted"]


@pytest.mark.parametrize("options", ["'--in-place', 'show.py', 'data.txt'", "'show.py', os.path.abspath('data.txt')"])
def test_a_checkout_that_a_follow_up_uses_is_kept(agent, follow_ups, options):
    agent.write("data.txt", "there")
    agent.write("show.py", "import sys\nprint(open(sys.argv[1]).read(), sys.version_info[1])")
    assert follow_ups(f"submit({options})") == [f"there {sys.version_info[1]}"]


def test_a_path_into_the_parents_environment_is_refused(follow_ups):
    assert "is deleted when that task ends" in follow_ups("submit('child.py', '--python', sys.executable)")[0]


def test_a_list_from_outside_does_not_include_the_projects_files_in_place_of_its_own(agent):
    agent.write("base.txt", "")
    (agent.root / "base.txt").write_text("toy")
    (agent.root / "list.txt").write_text("-r base.txt")
    assert "includes base.txt" in agent("submit", "--requirements", agent.root / "list.txt", "true", code=None).stderr
