"""clearml-agent's commands and command lines, typed as its users have them."""

import os
import pty
import signal
import socket
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from task_agent.config.hocon import read_hocon
from tests.support.waiting import wait_for

HOST = socket.gethostname()
SHOW = "import os; print('saw', *(os.environ.get(name) for name in ('CUDA_VISIBLE_DEVICES', 'MINE', 'FILES')))"


@pytest.fixture
def agent(agent, clearml):
    agent.prefix = clearml.prefix
    clearml.write_config(agent.home / "clearml.conf")
    return agent


def gated(gate):
    return f"import os, time\nprint('begun')\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.02)\nprint('ended')"


def profiles(agent):
    return agent.json("status")["profiles"]


def foreground(agent, *args, **options):
    """Returns once it serves. Its stdout and stderr go to one file."""
    log = agent.root / f"foreground-{len(list(agent.root.iterdir()))}"
    with log.open("w") as output:
        process = agent.popen("daemon", *args, stdout=output, stderr=output, **options)
    wait_for(lambda: " serves " in log.read_text() or process.poll() is not None, "the profile")
    assert process.poll() is None, log.read_text()
    return process, log


def test_command_lines_serve_side_by_side_each_with_its_own_config_and_environment(agent, clearml):
    agent.configure(gpus=["0", "1"])
    first, second = clearml.queue_name, f"{clearml.queue_name}-new"
    other = clearml.write_config(agent.root / "other.conf", "environment.FILES: other\nagent.worker_name: box")
    assert "has no queue" in agent("daemon", "--queue", second, "-d", code=1).stderr
    assert not agent.processes()

    line = ("daemon", "--queue", first.upper(), "--gpus", "0")
    agent(*line, "--detached", env={**agent.env, "MINE": "first"})
    agent("--config-file", other, "daemon", "--queue", second, "--create-queue", "--gpus", "0,1", "-d")
    (created,) = clearml.call("queues.get_all", name=second)["queues"]
    tasks = clearml.submit(SHOW), clearml.submit(SHOW, queue=created["id"])
    clearml.wait_for_output(tasks[0], "saw 0 first None")
    clearml.wait_for_output(tasks[1], "saw 0,1 None other")
    listed = agent("list").stdout
    assert f"{HOST}:gpu0 " in listed and "box:gpu0,1" in listed and second in listed

    assert "box:gpu0,1 returns with the daemon" in agent("daemon", "--stop").stderr
    agent(*line, "--stop")  # with no daemon to tell
    agent("daemon", "--detached")
    assert profiles(agent) == [f"box:gpu0,1 ({second})"]
    assert clearml.wait(clearml.submit(SHOW, queue=created["id"]))["status"] == "completed"
    assert "box:gpu0,1" in agent(*line, "--stop", code=1).stderr
    agent("daemon", "--stop", "box:gpu0,1")
    assert profiles(agent) == []


def test_a_foreground_command_ends_alone_and_leaves_its_task_running(agent, clearml):
    line = ("--queue", clearml.queue_name, "--foreground", "--git-user", "me", "--git-pass", "CANARY123456")
    process, log = foreground(agent, *line, start_new_session=True)
    assert b"CANARY" not in Path(f"/proc/{process.pid}/cmdline").read_bytes()
    task = clearml.submit("import os; print(os.environ.get('CLEARML_AGENT_GIT_PASS'))\n" + gated(agent.root / "gate"))
    wait_for(lambda: "None\nbegun\n" in log.read_text(), "the task's output in the terminal")

    killed, _ = foreground(agent, "--queue", clearml.queue_name, "--downtime", "0-24 MON-SUN")
    stopped, _ = foreground(agent, "--queue", clearml.queue_name, "--downtime", "0-24 MON-SUN")
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 0
    assert [name.split()[0] for name in profiles(agent)] == [f"{HOST}:cpu:1", f"{HOST}:cpu:2"]
    agent("daemon", "--stop", f"{HOST}:cpu:2")
    assert stopped.wait() == 0
    killed.kill()
    killed.wait()
    wait_for(lambda: profiles(agent) == [], "the killed command's profile to go")

    (agent.root / "gate").touch()
    assert clearml.wait(task)["status"] == "completed"
    assert "ended" in clearml.log(task)


def test_a_foreground_command_brings_back_a_daemon_that_was_killed_but_not_one_that_was_stopped(agent, clearml):
    agent.configure(gpus=["0"])
    process, _ = foreground(agent, "--queue", clearml.queue_name)
    assert "is already running" in agent("daemon", "--queue", clearml.queue_name, code=1).stderr
    supervisor = agent.json("status")["supervisor"]["pid"]
    os.kill(supervisor, signal.SIGTERM)  # as stopping the unit that started it does
    wait_for(lambda: supervisor not in [each.pid for each in agent.processes()], "the daemon to end")
    assert clearml.wait(clearml.submit(SHOW))["status"] == "completed"
    agent("daemon", "--stop")
    assert process.wait() == 0
    wait_for(lambda: not agent.processes(), "everything to end")


def test_the_same_detached_line_adds_a_cpu_worker_except_after_a_restart(agent, clearml):
    line = ("daemon", "--queue", clearml.queue_name, "--cpu-only", "--detached")
    agent(*line)
    agent(*line)
    tasks = [clearml.submit(gated(agent.root / "gate")) for _ in range(2)]
    for task in tasks:
        clearml.wait_for_output(task, "begun")
    agent.kill_all()
    agent(*line)
    assert len(profiles(agent)) == 2
    agent(*line, "--stop")
    assert len(profiles(agent)) == 1


def test_dynamic_gpus_share_out_a_pool(agent, clearml):
    agent.configure(gpus=["0", "1", "2", "3"])
    rest = clearml.create_queue(f"{clearml.queue_name}-rest")
    shares = (f"{clearml.queue_name}=1", f"{clearml.queue_name}-rest=1-4")
    agent("daemon", "--dynamic-gpus", "--gpus", "1-3", "--queue", *shares, "--detached")
    wait_for(lambda: {id: len(worker["queues"]) for id, worker in clearml.workers().items()} == {f"{HOST}:dgpu1-3": 2})
    clearml.wait_for_output(clearml.submit(f"{SHOW}\n{gated(agent.root / 'never')}"), "saw 1 ")
    clearml.wait_for_output(clearml.submit(SHOW, queue=rest), "saw 2,3 ")


def test_execute_exits_with_the_tasks_code_after_the_server_has_heard(agent, clearml):
    task = clearml.create("import os, sys; print('run', os.environ['MINE']); sys.exit(int(os.environ['MINE']))")
    done = agent("execute", "--id", task, "--log-file", "out.txt", env={**agent.env, "MINE": "3"}, code=3)
    assert done.stdout == "run 3\n"
    assert "run 3\n" in (agent.project / "out.txt").read_text()
    assert clearml.status(task) == "failed"
    assert "is failed, not queued" in agent("execute", "--id", task, "--require-queue", code=1).stderr
    assert "there is no task" in agent("execute", "--id", "0" * 32, code=1).stderr

    agent.env["MINE"] = "0"
    assert agent("execute", "--id", clearml.enqueue(task), "--require-queue", "--full-monitoring").stdout == "run 0\n"
    assert (clearml.status(task), clearml.entries()) == ("completed", [])

    copy = agent("execute", "--id", task, "--clone", "--disable-monitoring").stderr.split("the copy ")[1].split()[0]
    assert (clearml.task(copy)["name"], clearml.status(copy), clearml.log(copy)) == ("Clone of test", "in_progress", "")
    assert profiles(agent) == []


def test_execute_in_a_batch_job_aborts_on_sigterm_and_leaves_no_process(agent, clearml):
    task = clearml.create(gated(agent.root / "never"))
    process = agent.popen("execute", "--id", task, "--git-pass=CANARY123456", env={**agent.env, "SLURM_JOB_ID": "7"})
    assert process.stdout.readline() == "begun\n"
    assert b"CANARY" not in Path(f"/proc/{process.pid}/cmdline").read_bytes()
    (folder,) = (agent.state / "jobs").iterdir()
    agent.state = folder  # so that the fixture finds this daemon's processes
    assert agent.processes()
    process.terminate()
    process.communicate()
    assert (process.returncode, clearml.status(task)) == (130, "stopped")
    wait_for(lambda: not agent.processes(), "the job's daemon to end")


def test_imported_queue_files_serve_as_the_command_line_did(agent, clearml):
    agent.configure(gpus=["0", "1"])
    text = 'environment.FILES: file\nazure.storage.x: 1\nfiles.key { path: "~/key", contents: "CANARY-FILE" }'
    clearml.write_config(agent.home / "clearml.conf", text)
    old = f"clearml-agent daemon --queue {clearml.queue_name} --gpus 1 --git-pass CANARY123456 --detached"
    assert "CANARY" not in agent("config", "import", "--dry-run", old).stdout
    agent("config", "import", *old.split())
    assert "says this already" in agent("config", "import", old).stdout
    (file,) = (agent.config / "queues.d").iterdir()
    secret = clearml.config["api"]["credentials"]["secret_key"]
    assert file.stat().st_mode & 0o777 == 0o600
    assert secret not in file.read_text()

    shown = agent("config")
    assert 'gpu_groups = ["1"]' in shown.stdout and "api.api_server" in shown.stdout
    assert secret not in shown.stdout and "CANARY" not in shown.stdout
    assert "as sdk.azure.storage" in shown.stderr
    agent("daemon", "--detached")
    task = clearml.submit(f"{SHOW}; print(open(os.path.expanduser('~/key')).read().lower())")
    clearml.wait_for_output(task, "saw 1 None file\ncanary-file")

    variables = {"CLEARML_API_HOST": "http://127.0.0.1:9", "CLEARML_AUTH_TOKEN": "t", "HOME": str(agent.project)}
    agent.write("clearml.conf", "task_agent.keep_outputs = 30d")
    agent("config", "import", "--queue", clearml.queue_name, "--cpu-only", env={**agent.env, **variables})
    queue = agent.json("config")["queues"][f"{clearml.queue_name}-2"]
    second = queue["clearml"]
    assert queue["keep_outputs"] == 30 * 86400
    assert (second["queue"], second["config"]["api"]["api_server"]) == (clearml.queue_name, "http://127.0.0.1:9")


def test_init_tries_the_keys_and_writes_a_private_file(agent, clearml):
    api, file = clearml.config["api"], agent.root / "new/clearml.conf"
    key, secret = api["credentials"].values()
    urls = [api["web_server"], api["api_server"], api["files_server"]]
    answers = ["", key, "wrong", *urls, "n", key, secret, "", "", "", "server", "me", 'to"k$en', "git.test"]
    answers += ["https://index.test/simple", "", "30", "30d"]
    (agent.root / "answers").write_text("\n".join(answers) + "\n")
    with (agent.root / "answers").open() as stdin:
        done = agent("init", "--config-file", file, stdin=stdin)
    assert "refuses the credentials" in done.stderr
    assert secret not in done.stdout + done.stderr
    assert file.stat().st_mode & 0o777 == 0o600
    assert read_hocon(file) == {
        "api": api,
        "sdk": {"development": {"default_output_uri": api["files_server"]}},
        "agent": {
            "git_user": "me",
            "git_pass": 'to"k$en',
            "git_host": "git.test",
            "package_manager": {"extra_index_url": ["https://index.test/simple"]},
        },
        "task_agent": {"keep_outputs": "30d"},
    }
    assert "is valid" in agent("--config-file", file, "config", "check").stdout
    assert "left as it is" in agent("init").stdout


def test_init_does_not_show_a_block_that_is_pasted_into_a_terminal(agent, clearml):
    file = agent.home / "clearml.conf"
    block = file.read_text().strip()
    file.unlink()
    terminal, inner = pty.openpty()
    process = agent.popen("init", stdin=inner, stdout=inner, stderr=subprocess.STDOUT)
    wait_for(lambda: not termios.tcgetattr(inner)[3] & termios.ECHO, "the echo to be off")
    os.write(terminal, block.encode() + b"\n" * 8)
    assert process.wait() == 0
    assert termios.tcgetattr(inner)[3] & termios.ECHO
    shown = ""
    while "Wrote" not in shown:
        shown += os.read(terminal, 4096).decode()
    os.close(terminal)
    os.close(inner)
    assert f"API server URL [{clearml.config['api']['api_server']}]" in shown
    assert clearml.config["api"]["credentials"]["secret_key"] not in shown
    assert read_hocon(file) == clearml.config


def test_a_build_script_or_a_skip_variable_replaces_the_install(agent, clearml):
    own = agent.root / "own env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", own], check=True)
    (next(own.glob("lib/*/site-packages")) / "mine.py").write_text("WHERE = 'own'")
    script = {"binary": "python3.1", "requirements": {"pip": "no-such-package"}}
    task = clearml.create("import mine; print(mine.WHERE)", script)
    skip = {"CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1", "PATH": f"{own}/bin:{agent.env['PATH']}"}
    assert agent("execute", "--id", task, env={**agent.env, **skip}).stdout == "own\n"

    output = f'{{"binary": "{own}/bin/python", "entry_point": "%s", "working_dir": "%s"}}'
    arguments = '"$CLEARML_GIT_ROOT/$CLEARML_TASK_SCRIPT_ENTRY" "$CLEARML_GIT_ROOT"'
    build = agent.write("my build.sh", f"#!/bin/sh\nprintf '{output}' {arguments} >\"$CLEARML_CUSTOM_BUILD_OUTPUT\"\n")
    build.chmod(0o755)
    clearml.write_config(agent.home / "clearml.conf", f'agent.custom_build_script: "{build}"')
    assert agent("execute", "--id", task).stdout == "own\n"


def test_a_daemon_without_flags_says_that_it_does_not_serve_the_server(agent, clearml):
    assert "add --queue default" in agent("daemon", "--detached").stderr
    agent("daemon", "--stop")
    clearml.serve(agent)
    assert "--queue" not in agent("daemon", "--detached").stderr


def test_a_daemon_that_brings_back_a_profile_does_not_say_so(agent, clearml):
    agent("daemon", "--queue", clearml.queue_name, "--cpu-only", "--detached")
    agent("daemon", "--stop")
    assert "--queue" not in agent("daemon", "--detached").stderr


def test_each_command_line_reaches_its_server_by_its_own_proxy(agent, stand_in):
    agent.prefix, url, closed = [], stand_in.server.api_url, "http://127.0.0.1:1"
    agent("daemon", "--detached", env={**agent.env, "http_proxy": closed, "no_proxy": ""})
    line = ("daemon", "--queue", stand_in.queue_name, "--cpu-only")
    stand_in.write_config(agent.home / "clearml.conf", f'environment {{ http_proxy: "{url}", no_proxy: "" }}')
    proxied = {"CLEARML_API_HOST": closed}
    exempt = {"CLEARML_AGENT__ENVIRONMENT__HTTP_PROXY": closed, "CLEARML_AGENT__ENVIRONMENT__NO_PROXY": "127.0.0.0/8"}
    for variables in (proxied, exempt):
        assert "warning" not in agent(*line, "--detached", env=agent.env | variables).stderr
        assert stand_in.wait(stand_in.submit("pass"))["status"] == "completed"
        agent(*line, "--stop")
