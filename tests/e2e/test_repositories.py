"""Tasks that name a repository, through the daemon."""

from tests.rigs.git import PASSWORD, USER, HttpServer, Repo
from tests.support.waiting import wait_for

SCRIPT = """
import os, subprocess
print(subprocess.check_output(["git", "log", "--format=%H"], text=True), end="")
print("login", subprocess.run(["git", "ls-remote"], env={**os.environ, "GIT_TERMINAL_PROMPT": "0"}).returncode == 0)
"""


def test_a_queues_login_serves_the_checkout_and_not_the_task(agent, tmp_path):
    repo = Repo(tmp_path / "served/r.git", {"train.py": SCRIPT})
    with HttpServer(tmp_path / "served") as server:
        agent.queue("default", f'git.hosts = [{{ host = "{server.url}", user = {USER}, password = {PASSWORD} }}]')
        result = agent("run", "--repo", f"{server.url}/r.git", "--branch", "main", "train.py")
    assert repo.head in result.stdout
    assert "login False" in result.stdout
    assert PASSWORD not in result.stderr + agent("config").stdout
    assert "git" in agent("cache").stdout


def test_an_abort_during_the_first_fetch_leaves_the_mirror_usable(agent, tmp_path):
    repo = Repo(tmp_path / "served/public.git", {"train.py": "print('ran')"})
    with HttpServer(tmp_path / "served") as server:
        arguments = ("--repo", f"{server.url}/public.git", "--commit", repo.head, "train.py")
        agent.queue("default", f'git.hosts = [{{ host = "{server.url}", protocol = as-written }}]')
        server.open.clear()
        task = agent.submit(*arguments)
        wait_for(lambda: server.requests, "the fetch")
        agent("abort", task)
        assert agent.wait(task)["reason"] == "aborted"
        server.open.set()
        assert agent("run", *arguments).stdout == "ran\n"
