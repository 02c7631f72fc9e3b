"""Secrets in what the commands show, and in the state folder."""

from pathlib import Path

from task_agent.node.disk.files import append, walk
from tests.rigs.git import PASSWORD, USER, HttpServer, Repo
from tests.support.waiting import wait_for

PRINTS = """
import json, os, sys
given = [*sys.argv[1:], *(value for name, value in os.environ.items() if "CANARY" in value)]
print(*given, given, json.dumps(given), [value.strip() for value in given])
print("epoch,val_loss 0.410247 <pad>")
sys.exit(given[-1])
"""


def test_no_command_shows_a_secret_and_ordinary_values_stay(agent):
    agent.write("t.py", PRINTS)
    agent.queue("default", 'environment { OPENAI_API_KEY_2 = "CANARY-queue" }')
    variables = ["HF_TOKEN_WRITE=CANARY\\ä'1 ", "METRIC_KEY=val_loss", "MAX_TOKEN=1024", "PAD_TOKEN=<pad>"]
    options = [f"--env={variable}" for variable in variables]
    arguments = ["--password", "CANARY it's 2", "--token=CANARY-3", "db.token=CANARY-4", "CANARY\\ä'1"]
    first = agent("run", *options, "t.py", *arguments, code=1)
    assert "epoch,val_loss 0.410247 <pad>\n" in first.stdout
    agent.submit("--name", "with CANARY-5", "t.py", "--api-key", "CANARY-5")
    agent.submit("--sweep", "n=CANARY-6,CANARY-7", "t.py", "--token", "{n}")
    agent.submit("--sweep", "token=CANARY-8,CANARY-9", "--name", "sweep", "t.py", "{token}")
    tasks = range(1, 7)

    commands = [["wait", *tasks], ["ls"], ["ls", "--json"], ["status"], ["top"], ["config"]]
    commands += [[*command, task] for command in (["logs"], ["show"], ["show", "--json"]) for task in tasks]
    for done in [first, *(agent(*command, code=None) for command in commands)]:
        assert done.stdout + done.stderr
        assert "CANARY" not in done.stdout + done.stderr, done
    assert "CANARY" not in (agent.state / "daemon.log").read_text()
    assert [task["name"] for task in agent.json("ls")][1:5:2] == ["with ********", "t.py --token '********'"]


def test_a_log_reads_sensibly_after_a_power_cut_and_binary_output_stays_as_it_is(agent):
    assert agent("run", "--", "head", "-c", "100", "/dev/zero").stdout == "\0" * 100
    task = agent.submit("--env", "HF_TOKEN=CANARY-1", "--", "sh", "-c", "echo $HF_TOKEN; sleep 600")
    agent.wait_for_output(task, "********")
    folder = Path(agent.show(task)["history"][0]["folder"])
    agent.kill_all()
    append(folder / "task.log", bytes(4096))  # as file systems do that record a size before the data
    (folder / "secrets").write_bytes(b"")
    agent("daemon", "--detached")
    assert agent.wait(task)["reason"] == "interrupted"
    assert agent.log(task).startswith("********\n\n[task-agent: 4096 bytes left out")


def test_rm_leaves_no_secret_in_the_state_folder(agent):
    def holders():
        files = [entry.path for entry in walk(agent.state) if entry.is_file(follow_symlinks=False)]
        return [path for path in files if b"CANARY" in read(path)]

    def read(path):
        try:
            with open(path, "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    Repo(agent.root / "served/r.git", {"t.py": PRINTS})
    with HttpServer(agent.root / "served") as server:
        url = server.url.replace("://", f"://{USER}:{PASSWORD}@") + "/r.git"
        done = agent("run", "--repo", url, "--env", "HF_TOKEN=CANARY-1", "t.py", "--password", "CANARY-2", code=1)
    assert "epoch" in done.stdout
    assert holders()
    agent("rm", 1)
    wait_for(lambda: not holders(), f"no secret to be left, as in {holders()}", 20)
