"""`run` and the commands about tasks, as a new user meets them."""

import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from task_agent.client.core import PAGE_SIZE
from tests.support.rigs import needs
from tests.support.waiting import wait_for
from tests.support.wheels import build_wheel


def test_a_folder_with_a_script_and_requirements_runs_with_no_configuration(agent):
    build_wheel(agent.wheels, "toy", "2.0")
    agent.write("requirements.txt", "toy\n")
    agent.write("train.py", "import sys, toy\nprint(toy.VERSION, sys.argv[1:])\nopen('model.pt', 'w').write('w')\n")
    done = agent("run", "train.py", "--lr", "0.1", "--name", "it's")
    assert done.stdout == "2.0 ['--lr', '0.1', '--name', \"it's\"]\n"
    task = agent.show(1)
    assert (task["state"], task["exit_code"], task["queue"], task["worker"]) == ("completed", 0, "default", "cpu")
    assert (task["gpus"], task["attempts"]) == ([], 1)
    assert list(task["history"][0]["phases"]) == ["code", "environment", "launch", "run", "cleanup"]
    assert f"the files that it wrote are in {task['workdir']}: model.pt" in done.stderr
    assert "\033" not in done.stderr
    assert not (agent.project / "model.pt").exists()

    agent("run", "--", "true")
    assert Path(task["workdir"], "model.pt").read_text() == "w"
    assert "environment" in agent("show", 1).stdout
    agent("rm", 1)
    assert not Path(task["workdir"]).exists()
    assert [task["id"] for task in agent.json("ls")] == ["2"]

    supervisor = psutil.Process(agent.json("status")["supervisor"]["pid"])
    assert [port for each in (supervisor, *supervisor.children()) for port in each.net_connections("inet")] == []


def test_a_requirements_file_may_be_ignored_by_git_or_outside_the_project(agent):
    build_wheel(agent.wheels, "toy", "2.0")
    agent.write(".gitignore", "mine.txt\n")
    for file in ("mine.txt", "../beside.txt"):
        agent.write(file, "toy\n")
        assert agent("run", "--requirements", file, "python", "-c", "import toy; print(toy.VERSION)").stdout == "2.0\n"
    assert "outside the project" in agent("submit", "--in-place", "--requirements", file, "true", code=1).stderr
    assert "no such file" in agent("submit", "--requirements", "absent.txt", "true", code=1).stderr


def test_modules_commands_and_exit_codes(agent):
    agent.write("pkg/job.py", "import sys\nprint(sys.argv[1:])\nsys.exit(3)\n")
    assert agent("run", "-m", "pkg.job", "--name", "x y", code=3).stdout == "['--name', 'x y']\n"
    assert agent.show(1)["reason"] == "exit-code"
    agent.write("go.sh", 'echo "$1"; kill -SEGV $$\n')
    done = agent("run", "go.sh", "$(id)", code=139)
    assert done.stdout == "$(id)\n"
    assert "SIGSEGV" in done.stderr
    assert "cannot run 'no-such-program'" in agent("run", "--", "no-such-program", code=127).stdout
    assert "there is no file trian.py" in agent("run", "trian.py", code=1).stderr
    agent.write("n.ipynb", "{}")
    assert "n.ipynb is a notebook" in agent("run", "n.ipynb", code=1).stderr
    assert "there is no queue 'gpu'" in agent("run", "--queue", "gpu", "true", code=1).stderr
    assert "there is no task '99'" in agent("show", 99, code=1).stderr
    agent("wait", 1, code=1)


def test_variables_reach_the_task_and_secrets_are_masked(agent):
    agent.queue("default", 'environment { HF_HOME = "/data/hf", DB_PASSWORD = "hunter2hunter2", THREADS = 4 }')
    agent.write(
        "env.py",
        "import os, sys\n"
        "for name in sys.argv[1:]:\n"
        "    for character in f'{name}={os.environ.get(name)}\\n':\n"
        "        os.write(1, character.encode())\n",
    )
    env = {**agent.env, "HF_TOKEN": "CANARY123456", "OF_THIS_SHELL": "1"}
    names = ["HF_HOME", "THREADS", "A", "HF_TOKEN", "DB_PASSWORD", "OF_THIS_SHELL", "TASK_AGENT_TASK_ID"]
    done = agent("run", "--env", "A=b=c", "--env", "HF_TOKEN", "env.py", *names, "CUDA_VISIBLE_DEVICES", env=env)
    values = [line.partition("=")[2] for line in done.stdout.splitlines()]
    assert values == ["/data/hf", "4", "b=c", "*" * 12, "*" * 14, "None", "1", ""]
    assert "hunter2" not in agent("config").stdout + agent("logs", 1).stdout + agent("show", 1, "--json").stdout
    assert "you have no such variable" in agent("run", "--env", "UNSET", "true", code=1).stderr


def test_a_sweep_keeps_the_files_as_they_were(agent):
    agent("daemon", "--detached")
    agent("drain")
    agent.write("train.py", "import sys\nprint('old', *sys.argv[1:])\n")
    ids = agent.submit("--sweep", "lr=0.1,{seed}", "--sweep", "seed=1,2", "train.py", "--lr={lr}", "{seed}", "{x}")
    agent.write("train.py", "print('new')\n")
    assert "drained" in agent.show(1)["waiting"]
    agent("resume")
    agent("wait", *ids.split())
    expected = ["old --lr=0.1 1 {x}", "old --lr=0.1 2 {x}", "old --lr={seed} 1 {x}", "old --lr={seed} 2 {x}"]
    assert [agent.log(id).strip() for id in ids.split()] == expected
    assert agent("run", "train.py").stdout == "new\n"


def test_a_comma_in_brackets_does_not_split_a_sweep_value(agent):
    done = agent("run", "--sweep", "layers=[[1,2],[3]], (4, 5),6", "echo", "{layers}")
    assert done.stdout.splitlines() == ["[[1,2],[3]]", "(4, 5)", "6"]
    assert "left open in [3,[4]" in agent("run", "--sweep", "layers=[1,2],[3,[4]", "echo", "{layers}", code=1).stderr


def test_ls_gives_the_newest_or_every_page(agent):
    agent.queue("default", 'gpu_groups = ["0"]')
    ids = agent.submit("--sweep", f"n={','.join(map(str, range(PAGE_SIZE + 1)))}", "true", "{n}").split()
    assert "--all lists the rest" in agent("ls").stderr
    assert [task["id"] for task in agent.json("ls", "--limit", 2)] == ids[-2:]
    assert [task["id"] for task in agent.json("ls", "--all", "--state", "queued")] == ids


def test_retries_share_the_output_folder_and_retry_runs_the_same_code(agent):
    script = 'echo $TASK_AGENT_ATTEMPT >>"$TASK_AGENT_OUTPUT_DIR/n"; echo try; [ $TASK_AGENT_ATTEMPT = 3 ]'
    assert agent("run", "--retries", "1", "--", "sh", "-c", script, code=1).stdout == "try\ntry\n"
    agent("retry", 1)
    task = agent.wait(1)
    assert (task["state"], task["attempts"]) == ("completed", 3)
    assert Path(task["output_dir"], "n").read_text() == "1\n2\n3\n"
    assert agent("logs", "--attempt", 2, 1).stdout == "try\n"


def test_ctrl_c_aborts_and_a_closed_terminal_does_not(agent):
    for number, state in ((signal.SIGINT, "stopped"), (signal.SIGHUP, "running")):
        client = agent.popen("run", "--", "sh", "-c", "echo begun; sleep 600", start_new_session=True)
        assert client.stdout.readline() == "begun\n"
        os.killpg(client.pid, number)
        client.communicate()
        assert client.returncode == (130 if number == signal.SIGINT else -signal.SIGHUP)
        assert agent.json("ls")[-1]["state"] == state


def test_ctrl_c_aborts_when_it_also_ends_the_reader_of_the_output(agent):
    client = agent.popen("run", "--", "sh", "-c", "echo begun; sleep 600", stderr=subprocess.STDOUT)
    wait_for(lambda: client.stdout.readline() == "begun\n")
    client.stdout.close()
    client.send_signal(signal.SIGINT)
    client.wait()
    assert agent.wait(1)["reason"] == "aborted"


def test_a_terminal_gets_a_live_line(agent, gates):
    gates.submit("first")
    ours, theirs = pty.openpty()
    client = agent.popen("run", "--", "true", stderr=theirs, env={**agent.env, "TERM": "xterm"})
    seen = b""
    while b"in use by task 1" not in seen:
        seen += os.read(ours, 1024)
    assert b"\r" in seen
    gates.release("first")
    assert client.wait() == 0


def test_tasks_that_wrote_nothing_leave_only_their_logs(agent):
    agent.write("quiet.py", "import helper\n")
    agent.write("helper.py", "")
    assert "it wrote no files" in agent("run", "quiet.py").stderr
    left = {path.name for path in (agent.state / "tasks/1").rglob("*")}
    assert left == set()
    records = {path.name for path in (agent.state / "tasks/.agent/attempts/1/1").iterdir()}
    assert records <= {"progress.json", "secrets", "inventory", "setup.log", "task.log", "closing.log"}


def test_keep_outputs_takes_the_files_and_leaves_the_log(agent):
    agent.queue("default", "keep_outputs = 0s")
    assert agent("run", "--", "sh", "-c", "echo x | tee model.pt").stdout == "x\n"
    wait_for(lambda: not Path(agent.show(1)["workdir"]).exists(), "the outputs to expire")
    assert agent.log(1) == "x\n"


def test_control_characters_in_a_name_do_not_reach_the_terminal(agent):
    agent("run", "--name", "-rf \033]0;title\a\n", "true")
    assert "\033" not in agent("ls").stdout + agent("show", 1).stdout
    assert agent.show(1)["name"] == "-rf \033]0;title\a\n"


# What each shell offers for $LINE. zsh's two ways of offering are replaced, as they need a terminal.
COMPLETIONS = {
    "bash": """eval "$(_TASK_AGENT_COMPLETE=bash_source task-agent)"; COMP_WORDS=($LINE)
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _task_agent_completion task-agent; printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """autoload -U compinit; compinit -uD; eval "$(_TASK_AGENT_COMPLETE=zsh_source task-agent)"
        _describe() { print -rl -- ${(P)3}; }; compadd() { print -rl -- ${(P)5}; }
        words=(${=LINE}); CURRENT=$#words; $_comps[task-agent]; true""",
    "fish": "_TASK_AGENT_COMPLETE=fish_source task-agent | source; complete -C $LINE",
}


@pytest.mark.parametrize("shell", COMPLETIONS)
def test_shell_completion_offers_commands_ids_and_queues(agent, shell):
    def complete(line):
        env = {**agent.env, "LINE": line, "PATH": f"{agent.command.parent}:{agent.env['PATH']}"}
        offers = subprocess.check_output([shell, "-c", COMPLETIONS[shell]], env=env, text=True)
        assert "\033" not in offers
        return [re.split("[:\t]", offer)[0] for offer in offers.splitlines()]

    needs(shell)
    agent.queue("default", 'gpu_groups = ["0"]')
    agent.submit("--name", "two\nlines \033[2J", "--sweep", f"n={','.join('abcdefghij')}", "true", "{n}")
    assert complete("task-agent sub") == ["submit"]
    assert complete("task-agent logs 1") == ["1", "10"]
    assert complete("task-agent run --queue d") == ["default"]


def test_files_are_found_wherever_the_task_put_them(agent):
    script = 'mkdir ../results many; touch ../results/a "$TASK_AGENT_OUTPUT_DIR/model.pt"; cd many; touch $(seq 30)'
    said = agent("run", "--", "sh", "-c", script).stderr
    assert f"are in {agent.state}/tasks/1: output/model.pt, 1/results/a, " in said
    assert agent.show(1)["output_count"] == 32


def test_a_new_database_does_not_take_an_old_folder_for_its_tasks(agent):
    agent("run", "echo", "old")
    agent("daemon", "--stop")
    for file in agent.state.glob("internal/tasks.db*"):
        file.write_text("damaged " * 100)
    assert agent("run", "--", "sh", "-c", "echo new; exit 3", code=3).stdout == "new\n"
    assert (agent.log(1), agent.log(2)) == ("old\n", "new\n")
    shutil.move(agent.state, agent.root / "moved")
    shutil.rmtree(agent.root / "moved/internal")
    wait_for(lambda: not agent.processes(), "a daemon without its state to end")
