"""A task's code after a power cut, after damage to the store, and in a state folder with an odd path."""

import os

import pytest

from tests.rigs.git import Repo
from tests.rigs.power import Power
from tests.support.agent import Agent
from tests.support.rigs import needs

SHOW = ("--", "sh", "-ec", "cat file; git describe --tags; git fsck --no-dangling")


@pytest.fixture
def project(agent):
    agent.project /= "repository"
    repo = Repo(agent.project, {"file": "committed\n"})
    repo.git("tag", "v1")
    return repo


def test_a_power_cut_after_a_submit_loses_no_code(agent, project):
    with Power(agent) as power:
        agent("run", *SHOW)
        agent("drain")
        project.write({"file": "edited\n"})
        queued = agent.submit(*SHOW)
        power.state.commit_journal()
        power.cut()
        agent("daemon", "--detached")
        agent("resume")
        assert agent.wait(queued)["state"] == "completed"
        assert agent.log(queued) == agent("run", *SHOW).stdout == "edited\nv1\n"


def test_a_power_cut_after_a_fetch_leaves_code_tags_and_large_files_right(agent, project):
    needs("git-lfs")
    project.git("lfs", "install", "--local")
    project.commit({".gitattributes": "file filter=lfs\n", "file": "large\n"})
    project.git("tag", "v2")
    (agent.home / ".gitconfig").write_text("[core]\nfsync = none\n")
    run = ("run", "--repo", project.path, "--commit", project.head, *SHOW)
    with Power(agent) as power:
        # It cuts the power while the task runs, as the end of a task syncs its disk.
        agent.wait_for_output(agent.submit(*run[1:5], "--", "sh", "-c", "echo begun; sleep 600"), "begun")
        power.state.commit_journal()
        power.cut()
        agent("daemon", "--detached")
        agent("abort", 1, code=None)
        assert agent(*run).stdout == "large\nv2\n"


def test_a_project_can_be_submitted_after_its_packs_were_damaged(agent, project):
    agent.write("untracked", os.urandom(1000))
    agent("run", *SHOW)
    for pack in agent.state.glob("internal/snapshots/**/*.pack"):
        pack.chmod(0o644)
        with pack.open("r+b") as file:
            file.seek(50)
            file.write(bytes(100))
    assert agent("run", *SHOW).stdout == "committed\nv1\n"


def test_a_task_runs_in_a_state_folder_below_a_git_folder_with_a_line_break(tmp_path):
    with Agent(tmp_path) as agent:
        agent.state = tmp_path / ".git/a\nb"
        agent.env["TASK_AGENT_STATE_DIR"] = str(agent.state)
        agent.project /= "repository"
        Repo(agent.project, {"file": "committed\n"}).git("tag", "v1")
        assert agent("run", *SHOW).stdout == agent("run", "--repo", ".", *SHOW).stdout == "committed\nv1\n"
