"""The control folder, through which the agent tells a container what to run and learns what happened."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from task_agent.backend import ExitRecord, install_log_copier, remove_tree
from task_agent_backends.images.setup_scripts import script_files
from task_agent_backends.images.values import ContainerMount

INSIDE = "/.task-agent"
# Read now, so that an upgrade under a running worker cannot pair old code with a new script.
_INIT = Path(__file__).with_name("init.sh").read_bytes()
_READY = f"""\
command -v python >/dev/null || ! command -v python3 >/dev/null || PATH=$PATH:{INSIDE}
echo ready >>{INSIDE}/record
"""


class ControlFolder(NamedTuple):
    """A folder that is mounted at INSIDE in one container, which can write only to its record, log and spare.

    Its files are open to every uid. Only the mode of the attempt's scratch folder keeps other users out.
    """

    path: Path

    def create(self, body: str, cwd: Path | str = "/", scripts: Sequence[str] = ()) -> None:
        """Create the folder anew. Its container will run the setup scripts in `cwd` and then the shell code `body`."""
        self.path.parent.mkdir(exist_ok=True)
        self.path.parent.chmod(self.path.parent.stat().st_mode & ~0o077)
        remove_tree(self.path)
        self.path.mkdir()
        self.path.chmod(0o755)
        self.put("init.sh", _INIT)
        for name, text in script_files(INSIDE, cwd, scripts, _READY + body).items():
            self.put(name, text)
        self.put("python", b'#!/bin/sh\nexec python3 "$@"\n', 0o755)
        self.put("record", b"\n", 0o666)  # takes its block now, so that the result fits on a full disk too
        self.put("log", b"", 0o666)
        self.put_pipe("pipe")

    def add_task_files(self, python: str) -> None:
        """Add what only the task's own container needs. `python` runs the log copier."""
        install_log_copier(self.path)
        (self.path / "log_copier.py").chmod(0o644)
        (self.path / "spare").chmod(0o666)
        self.put("copier", os.fsencode(f"{shlex.quote(python)} -I -S {INSIDE}/log_copier.py {INSIDE}/spare\n"))
        self.put_pipe("watched")

    def announce_worker(self) -> BinaryIO:
        """Tell init.sh that a worker will see the task end, for as long as the returned file stays open."""
        pipe = open(self.path / "watched", "r+b", buffering=0)  # noqa: SIM115
        pipe.write(b"\n")
        return pipe

    def put_pipe(self, name: str) -> Path:
        os.mkfifo(self.path / name)
        (self.path / name).chmod(0o666)
        return self.path / name

    def put(self, name: str, data: bytes, mode: int = 0o644) -> Path:
        (self.path / name).write_bytes(data)
        (self.path / name).chmod(mode)
        return self.path / name

    def mounts(self, log: Path | None = None) -> list[ContainerMount]:
        """Return the folder's mounts. The container's output goes to `log`, or else to the folder's own."""
        writable = [name for name in ("record", "spare") if (self.path / name).exists()]
        return [
            ContainerMount("bind", str(self.path), INSIDE, read_only=True),
            *(ContainerMount("bind", str(self.path / name), f"{INSIDE}/{name}") for name in writable),
            ContainerMount("bind", str(log or self.path / "log"), f"{INSIDE}/log"),
        ]

    def read(self, name: str) -> str:
        with suppress(FileNotFoundError), open(self.path / name, errors="replace", newline="") as file:
            return file.read(1 << 20)
        return ""

    def notes(self) -> dict[str, str]:
        """Return the lines of init.sh's record, keyed by their first word: `started`, `ready` and so on."""
        return dict(line.partition(" ")[::2] for line in self.read("record").splitlines() if line)

    def exit_record(self) -> ExitRecord | None:
        return ExitRecord.read(self.path / "record")


def init_command(shell: str = "/bin/sh", entrypoint: Sequence[str] = ()) -> list[str]:
    """Return the command line that makes a container follow its control folder."""
    # Only bash can give SIGINT back to a command in the background. With --posix it leaves BASH_ENV for later.
    first = [shell, "--posix"] if shell.endswith("bash") else [shell]
    return [*first, f"{INSIDE}/init.sh", *entrypoint, shell, f"{INSIDE}/run.sh"]
