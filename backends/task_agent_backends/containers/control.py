"""The folder through which the agent tells one container what to run, and hears what happened."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import remove_tree
from task_agent_backends import log_copier
from task_agent_backends.containers.values import Mount

INSIDE = "/.task-agent"
# Read now, so that an upgrade under a running worker cannot pair old code with a new script.
_INIT = Path(__file__).with_name("init.sh").read_bytes()
_COPIER = Path(log_copier.__file__).read_bytes()
# The scripts are sourced, so that what they export stays. One that ends its shell with `exit 0` is followed by the
# rest in a new one, since no shell runs an EXIT trap twice. With -p, bash does not read BASH_ENV again.
_RUN = """\
_step=${{_resume:-0}} _agent_scripts={inside}
unset _resume
while _step=$((_step + 1)); cd {cwd} || exit; [ -e "$_agent_scripts/setup-$_step.sh" ]; do
    trap '[ $? = 0 ] && export _resume=$_step && exec "${{BASH:-/bin/sh}}" ${{BASH:+-p}} "$_agent_scripts/run.sh"' EXIT
    set -e
    . "$_agent_scripts/setup-$_step.sh"
    {{ set +eux; }} 2>/dev/null
done
trap - EXIT
{body}
"""
_READY = f"""\
command -v python >/dev/null || ! command -v python3 >/dev/null || PATH=$PATH:{INSIDE}
echo ready >>{INSIDE}/record
"""


class Control(NamedTuple):
    """The container can only read it, its record aside. Anyone who gets past `scratch` can, whatever their uid."""

    path: Path

    @classmethod
    def of(cls, folder: AttemptFolder, role: str) -> "Control":
        return cls(folder.scratch / role)

    def create(self, body: str, cwd: Path | str = "/", scripts: Sequence[str] = ()) -> None:
        """`body` is the shell code to run after the scripts."""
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
        """Adds what only the task's own container needs. `python` is to copy its output."""
        self.put("log_copier.py", _COPIER)
        self.put("copier", os.fsencode(f"{shlex.quote(python)} -I -S {INSIDE}/log_copier.py {INSIDE}/spare\n"))
        log_copier.make_spare(str(self.put("spare", b"", 0o666)))
        self.put_pipe("watched")

    def announce_worker(self) -> BinaryIO:
        """Tells init.sh that a worker will see the task end, for as long as the returned file stays open."""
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

    def mounts(self, log: Path | None = None) -> list[Mount]:
        writable = [name for name in ("record", "spare") if (self.path / name).exists()]
        return [
            Mount("bind", str(self.path), INSIDE, read_only=True),
            *(Mount("bind", str(self.path / name), f"{INSIDE}/{name}") for name in writable),
            Mount("bind", str(log or self.path / "log"), f"{INSIDE}/log"),
        ]

    def read(self, name: str) -> str:
        with suppress(FileNotFoundError), open(self.path / name, errors="replace", newline="") as file:
            return file.read(1 << 20)
        return ""

    def record(self) -> dict[str, str]:
        """Each line's first word, and the rest of it."""
        return dict(line.partition(" ")[::2] for line in self.read("record").splitlines() if line)

    def killed(self) -> tuple[str, ...]:
        """The command lines of what the task left running."""
        lines = self.read("record").splitlines()
        return tuple(line.removeprefix("killed ") for line in lines if line.startswith("killed "))


def script_files(folder: str, cwd: Path | str, scripts: Sequence[str], body: str) -> dict[str, bytes]:
    """The files for a container's `folder`, by name. run.sh runs the setup scripts, and then the shell code `body`."""
    files = {f"setup-{number}.sh": script for number, script in enumerate(scripts, 1)}
    files["run.sh"] = _RUN.format(inside=shlex.quote(folder), cwd=shlex.quote(str(cwd)), body=body)
    return {name: os.fsencode(text) for name, text in files.items()}


def command(shell: str = "/bin/sh", entrypoint: Sequence[str] = ()) -> list[str]:
    """What a container runs to do as its control folder says."""
    # Only bash can give SIGINT back to a command in the background. With --posix it leaves BASH_ENV for later.
    first = [shell, "--posix"] if shell.endswith("bash") else [shell]
    return [*first, f"{INSIDE}/init.sh", *entrypoint, shell, f"{INSIDE}/run.sh"]


def exports(variables: Mapping[str, str]) -> str:
    """Shell code that sets them. A NUL stands for the PATH that the shell has by then."""
    values = {name: '"$PATH"'.join(map(shlex.quote, value.split("\0"))) for name, value in variables.items()}
    return "".join(f"export {name}={value}\n" for name, value in values.items())
