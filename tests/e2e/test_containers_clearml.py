"""ClearML's tasks in containers, and `build`."""

# ruff: noqa: F811

import subprocess

import pytest

from tests.rigs.clearml import SDK, wheels
from tests.rigs.clearml_server import KEY, SECRET
from tests.rigs.sites import on, site, sites  # noqa: F401
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.xdist_group("containers-clearml")
PINGS = "import os, urllib.request as web\n"
PINGS += "print('ping', web.urlopen(os.environ['CLEARML_API_HOST'] + '/debug.ping').status)\n"


@pytest.fixture
def clearml(site):
    with site.server() as clearml:
        clearml.write_config(site.agent.home / "clearml.conf")
        yield clearml


@on("docker")
def test_daemon_and_execute_run_a_servers_tasks_in_containers(site, clearml):
    agent, image = site.agent, site.engine.base()
    data = agent.write("data/file", "mounted").parent
    settings = f'task_agent.docker {{ host = "{site.engine.host}", allow_mounts = ["{data}"] }}'
    clearml.write_config(
        agent.home / "clearml.conf", f'{settings}\nagent.extra_docker_shell_script = ["export A=queue"]'
    )
    line = ["daemon", "--queue", clearml.queue_name, "--cpu-only", "--docker", image, "-e B=default"]
    agent(*line, "--detached")
    try:
        plain = clearml.submit(PINGS + "print(os.environ['A'], os.environ['B'], os.environ['CLEARML_DOCKER_IMAGE'])")
        own = {"image": image, "arguments": f"--ipc=host -e 'B=a b' -v {data}:/data:ro -e DB_PASS=CANARY123456"}
        own["setup_shell_script"] = 'if true; then\n  export A="$A, task"\nfi\n'
        source = "import os\nprint(*map(os.getenv, ('A', 'B', 'DB_PASS')), open('/data/file').read())"
        mounting = clearml.submit(source, container=own)
        bridged = clearml.submit(PINGS, container={"image": image, "arguments": "--network bridge"})
        greedy = clearml.submit(PINGS, container={"image": image, "arguments": f"-v {data}/..:/x"})
        statuses = [clearml.wait(task)["status"] for task in (plain, mounting, bridged, greedy)]
        assert statuses == ["completed", "completed", "failed", "failed"], clearml.log(plain)
        assert f"ping 200\nqueue default {image}" in clearml.log(plain)
        assert "queue, task a b ************ mounted" in clearml.log(mounting)
        assert "is unreachable from the container" in clearml.log(bridged)
        assert "docker.allow_mounts" in clearml.log(greedy)
    finally:
        agent(*line, "--stop")

    skipping = {"image": image, "arguments": "-e CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL=1"}
    task = clearml.create(PINGS, {"binary": "python3.7", "requirements": {"pip": "absent"}}, container=skipping)
    assert "ping 200" in agent("execute", "--id", task, "--cpu-only", "--docker").stdout


@on("podman")
def test_the_sdk_attaches_uploads_and_can_be_stopped_in_a_container(site, clearml):
    agent, links = site.agent, wheels("sdk", SDK, "nbconvert", "ipython")
    settings = f'podman.host = "{site.engine.host}", packages.find_links = ["{links}"], stop_grace = 1h'
    clearml.write_config(agent.home / "clearml.conf", f"task_agent {{ {settings} }}")
    line = ["daemon", "--queue", clearml.queue_name, "--cpu-only", "--podman", site.engine.base(), "-e PIP_NO_INDEX=1"]
    agent(*line, "--detached")
    try:
        source = "import clearml, time\ntask = clearml.Task.init('tests', 'ignored')\n"
        source += "task.upload_artifact('result', 'x', wait_on_upload=True)\nprint('ready')\ntime.sleep(1000)"
        task = clearml.submit(source, {"requirements": {"pip": SDK}})
        clearml.wait_for_output(task, "ready\n")
        clearml.call("tasks.stop", task=task)
        document = clearml.wait(task)
        assert (document["status"], document["execution"]["artifacts"][0]["key"]) == ("stopped", "result")
    finally:
        agent(*line, "--stop")


@on()
def test_a_built_image_runs_alone_holds_no_secret_and_is_a_base_for_others(site):
    agent, engine = site.agent, site.engine
    build_wheel(agent.wheels, "toy", "2.0")
    agent.write("requirements.txt", "toy\n")
    agent.write(
        "job.py",
        "import os, sys, toy\nopen('out', 'w')\n"
        "print(toy.VERSION, sys.argv[1:], *map(os.getenv, ('A', 'B', 'MY_TOKEN')))",
    )
    base = engine.image("nameless", changes=["USER 12345"]) if site.kind == "docker" else engine.base()
    packages = f'packages.find_links = ["{agent.wheels}"]'
    queue = site.queue(packages, arguments=["-e PIP_NO_INDEX"], setup_script="export B='$b\n\"' C=x-$MY_TOKEN")
    task = agent.submit(queue, "--env", "A=a", "--env", "MY_TOKEN=CANARY123456", "job.py", "it's $HOME")
    agent.wait(task)
    target = "localhost/built:1"
    done = agent("build", "--id", task, f"--{engine.backend}", base, "--target", target)
    assert "MY_TOKEN" in done.stderr and "CANARY" not in done.stderr

    assert engine("run", "--rm", "--network=none", target) == """2.0 ["it's $HOME"] a $b\n" None"""
    saved = subprocess.run([*engine.command, "save", target], capture_output=True, check=True, cwd="/").stdout
    assert b"import os, sys, toy" in saved and b"CANARY123456" not in saved
    assert not engine.inspect(target)["Config"].get("Labels")

    agent.write("requirements.txt", "toy\nmore\n")
    build_wheel(agent.wheels, "more")
    agent.write("other.py", "import more, toy\nprint(toy.__file__)")
    assert agent("run", "--image", target, "other.py").stdout.startswith(f"/opt/task-agent/{task}/env/")


@on("docker")
def test_a_built_image_can_report_to_the_server(site, clearml):
    agent, engine = site.agent, site.engine
    build_wheel(agent.wheels, "toy", "2.0")
    clearml.write_config(
        agent.home / "clearml.conf",
        f'task_agent {{ docker.host = "{engine.host}", packages.find_links = ["{agent.wheels}"] }}',
    )
    source = (
        "import os, toy\nprint(os.environ['CLEARML_TASK_ID'], toy.__file__, os.environ['CLEARML_API_SECRET_KEY'])\n"
    )
    source += "raise SystemExit(int(os.environ['CODE']))"
    task = clearml.create(source, {"requirements": {"pip": "toy"}}, container={"image": "localhost/absent"})
    before = clearml.task(task)
    build = ["build", "--id", task, "--force-docker", "--docker", engine.base(), "-e PIP_NO_INDEX=1"]
    agent(*build, "--entry-point", "clone_task", "--target", "cloning")
    agent(*build, "--entry-point", "reuse_task", "--install-globally")
    assert clearml.task(task) == before

    run = ["run", "--rm", "--network=host", f"-eCLEARML_API_ACCESS_KEY={KEY}", f"-eCLEARML_API_SECRET_KEY={SECRET}"]
    clone = engine(*run, "-eCODE=0", "cloning").split()[0]
    assert (clearml.task(clone)["name"], clearml.status(clone)) == ("Clone of test", "completed")
    assert clearml.task(task) == before
    engine(*run, "-eCODE=3", f"task_id_{task}", check=False)
    assert clearml.status(task) == "failed"
    assert clearml.log(task) == f"{task} /usr/local/lib/python3.11/dist-packages/toy/__init__.py {'*' * len(SECRET)}\n"
    saved = subprocess.run([*engine.command, "save", "cloning"], capture_output=True, check=True).stdout
    assert SECRET.encode() not in saved
    assert (
        "holds no credentials"
        in subprocess.run([*engine.command, "run", "--rm", "cloning"], capture_output=True, text=True).stderr
    )


def test_a_built_folder_needs_neither_the_agent_nor_its_cache(agent):
    build_wheel(agent.wheels, "toy", "2.0")
    agent.write("requirements.txt", "toy\n")
    source = "import os, toy\nopen(os.environ['TASK_AGENT_OUTPUT_DIR'] + '/model', 'w')\n"
    agent.write("job.py", source + "print(toy.VERSION, os.environ['A'], os.getenv('MY_TOKEN'))")
    agent("run", "--image", "python:3.12", "--env", "A=it's $A", "--env", "MY_TOKEN=CANARY123456", "job.py")
    assert "the image python:3.12 is not used" in agent("logs", 1).stderr
    target = agent.root / "my build"
    done = agent("build", "--id", 1, "--target", target)
    assert "MY_TOKEN" in done.stderr
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert "keep one" in agent("build", "--id", 1, "--docker", "--podman", code=1).stderr
    assert "exists already" in agent("build", "--id", 1, "--target", target, code=1).stderr
    assert "there is no task" in agent("build", "--id", 2, code=1).stderr
    agent("build", "--id", 1, "--python-version", "banana", code=1)
    assert not list(agent.project.glob("task_id_*")) and not list(agent.state.glob("build-*"))
    agent.kill_all()
    agent.state.rename(agent.root / "gone")
    printed = subprocess.check_output(["sh", "-c", lines["command"]], cwd=lines["working folder"])
    assert printed == b"2.0 it's $A None\n" and (target / "output/model").exists()


@on("docker")
def test_no_image_is_made_if_a_file_in_it_would_hold_a_secret(site):
    site.agent.write(".env", "CANARY123456")
    script = "echo 'index-url = https://team:CANARY123456@index.test' >/etc/private.conf"
    task = site.agent.submit(site.queue(setup_script=script), "--", "true")
    site.agent.wait(task)
    done = site.agent("build", "--id", task, "--docker", "--target", "leaky", code=1)
    assert all(words in done.stderr for words in ("would hold a secret", "/etc/private.conf", "/code/.env"))
    assert site.engine("images", "-q", "leaky") == ""
