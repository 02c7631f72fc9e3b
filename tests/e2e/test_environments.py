"""Environments through the real command line. tests/unit/envs has the details."""

import sys

from tests.rigs.environments import project_files, user_environment
from tests.rigs.git import PASSWORD, USER, HttpServer, Repo
from tests.support.wheels import build_wheel

SHOW = "import toy; print(toy.VERSION)\n"


def test_what_a_task_does_to_its_environment_is_seen_by_no_later_task(agent):
    build_wheel(agent.wheels, "toy")
    build_wheel(agent.wheels, "extra")
    agent.write("requirements.txt", "toy\r\n".encode("utf-16"))
    agent.write("show.py", SHOW + "import extra\n")
    edit = 'file=$(python -c "import toy; print(toy.__file__)"); chmod u+w "$file"; echo "VERSION = 666" >>"$file"'
    assert agent("run", "--", "sh", "-ec", f"pip install -q extra; {edit}; python show.py").stdout == "666\n"
    later = agent("run", "show.py", code=1)
    assert later.stdout.startswith("1.0\n")
    assert "install the package extra: add it to the project's requirements.txt" in later.stderr


def test_an_environment_that_the_user_already_has(agent):
    own = user_environment(agent.root / "own", build_wheel(agent.root, "toy", "7.0")).parents[1]
    agent.write("show.py", SHOW)
    done = agent("run", "show.py", env={**agent.env, "VIRTUAL_ENV": str(own)})
    assert (done.stdout, "activated environment" in done.stderr) == ("7.0\n", True)

    build_wheel(agent.wheels, "top", requires=["toy"])
    agent.queue("default", f'venv.base = "{own}"')
    agent("reload")
    assert agent("run", "--package", "top", "--", "python", "-c", f"import top; {SHOW}").stdout == "7.0\n"


def test_a_build_script_may_provide_the_environment(agent):
    answer = f'{{"binary": "{sys.executable}", "entry_point": "other.py", "working_dir": "sub"}}'
    script = f"""test ! -e usual || exit 0; test ! -e broken; echo '{answer}' >"$TASK_AGENT_BUILD_OUTPUT" """
    agent.queue("default", f'venv.build_script = """{script}"""')
    agent.write("main.py", "print('main')")
    agent.write("sub/other.py", "import sys; print(sys.executable, *sys.argv)")
    assert agent("run", "main.py", "x").stdout == f"{sys.executable} other.py x\n"
    agent.write("broken", "")
    assert "venv.build_script exited with code 1" in agent("run", "main.py", code=1).stderr
    agent.write("usual", "")
    assert agent("run", "main.py").stdout == "main\n"


def test_private_git_requirements_and_their_private_dependencies(agent):
    with HttpServer(agent.root / "served") as server:
        inner = Repo(agent.root / "served/toy", project_files("toy"))
        Repo(agent.root / "served/outer", project_files("outer", requires=[f"toy @ git+{server.url}/toy"]))
        agent.write("show.py", SHOW)
        refused = agent("run", "--package", f"git+{server.url}/toy@{inner.head}", "show.py", code=1)
        assert "git.hosts" in refused.stderr

        with_login = server.url.replace("//", f"//{USER}:{PASSWORD}@")
        assert agent("run", "--package", f"git+{with_login}/toy", "show.py").stdout == "1.0\n"

        agent.queue("default", f'git.hosts = [{{ host = "{server.url}", user = {USER}, password = {PASSWORD} }}]')
        agent("reload")
        assert agent("run", "--package", f"git+{server.url}/outer", "show.py").stdout == "1.0\n"
    for task in (2, 3):
        shown = agent("show", task, "--json").stdout + agent("logs", task).stderr
        assert inner.head in shown
        assert PASSWORD not in shown
    files = [path for path in (agent.state / "cache").rglob("*") if path.is_file()]
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]


def test_a_conda_file_that_is_passed_over_is_mentioned(agent):
    agent.write("environment.yml", "dependencies: [numpy]")
    assert "environment.yml counts only on a queue with backend = conda" in agent("run", "--", "true").stderr
