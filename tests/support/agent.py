"""The installed command, with folders and a daemon of its own."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

COMMAND = Path(sys.executable).with_name("task-agent")
PYTHON_WARNING = re.compile(r"^\S+\.py:\d+: \w*Warning: .*", re.MULTILINE)
FOREIGN = ("PIP_", "UV_", "CLEARML_", "TRAINS_", "TASK_AGENT_", "VIRTUAL_ENV", "CONDA_", "XDG_", "GIT_", "CUDA_VISIBLE")


class Agent:
    """Packages come from `wheels` alone. The machine has no GPU unless the test declares some."""

    def __init__(self, root, prefix=(), command=COMMAND):
        self.root, self.prefix, self.command = root, list(prefix), command
        self.config, self.state, self.home = root / "config", root / "state", root / "home"
        self.project, self.wheels = root / "project", root / "wheels"
        for folder in (self.config / "queues.d", self.home, self.project, self.wheels):
            folder.mkdir(parents=True)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
        self.env.update(
            PATH="/usr/bin:/bin:/usr/sbin:/sbin:" + os.environ["PATH"],
            HOME=str(self.home),
            TASK_AGENT_CONFIG_DIR=str(self.config),
            TASK_AGENT_STATE_DIR=str(self.state),
            PIP_CONFIG_FILE=os.devnull,
            PIP_NO_INDEX="1",
            PIP_FIND_LINKS=str(self.wheels),
        )
        self._commands = []
        self.configure()

    def configure(self, text="", gpus=()):
        (self.config / "agent.conf").write_text(f"gpus.devices = {json.dumps(list(gpus))}\n{text}\n")

    def queue(self, name, text=""):
        (self.config / "queues.d" / f"{name}.conf").write_text(text)

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def popen(self, *args, **options):
        """Starts a command. It is killed, and its pipes are closed, when the agent's block ends."""
        options = {"cwd": self.project, "env": self.env, "stdin": subprocess.DEVNULL, "text": True, **options}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        self._commands.append(subprocess.Popen([*self.prefix, self.command, *map(str, args)], **options))
        return self._commands[-1]

    def __call__(self, *args, code=0, **options):
        """Runs a command and checks its exit code, unless that is None."""
        process = self.popen(*args, **options)
        try:
            stdout, stderr = process.communicate()
        finally:
            process.kill()
        assert code in (None, process.returncode), f"{args} exited with {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def json(self, *args):
        return json.loads(self(*args, "--json").stdout)

    def submit(self, *args):
        return self("submit", *args).stdout.strip()

    def show(self, task):
        return self.json("show", task)

    def log(self, task):
        """What the task itself printed."""
        return self("logs", task).stdout

    def wait(self, task):
        self("wait", task, code=None)
        return self.show(task)

    def wait_for_output(self, task, text):
        wait_for(lambda: text in self.log(task), f"{text!r} in the log of task {task}")

    def processes(self, in_command=""):
        """The daemon, shims and tasks of this agent, known by the state folder in their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("TASK_AGENT_STATE_DIR") == str(self.state)
                if ours and process.status() != psutil.STATUS_ZOMBIE and in_command in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_all(self):
        """As a power cut would: nothing gets to see the others die."""
        killed = set()

        def has_ended(process):
            """One that is still exiting has lost its environment, and may yet hold its locks."""
            try:
                return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
            except psutil.NoSuchProcess:
                return True

        def kill():
            killed.update(processes := self.processes())
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):
                        action(process)
            return not processes and all(map(has_ended, killed))

        wait_for(kill, "the agent's processes to die")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill_all()
        for command in self._commands:
            with command:
                command.kill()
        with suppress(FileNotFoundError):
            if "PYTEST_CURRENT_TEST" in os.environ:
                log = (self.state / "daemon.log").read_text(errors="replace")
                print(log[-8000:])  # shown if the test failed
                warnings = PYTHON_WARNING.findall(log)
                assert not warnings, f"the daemon issued Python warnings: {warnings}"
