"""Run the portable program, on this machine or in a container."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from task_agent.backend import Job
from task_agent.envs import machine
from task_agent.envs.errors import IndexUnreachable, NoPython
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.portable import protocol
from task_agent.model.errors import PrepareFailed
from task_agent.node.cache.uv import uv_path
from task_agent.node.disk.files import remove_tree

_SOURCE = Path(protocol.__file__).parent
_MAIN = "import sys\nfrom portable.main import main\nmain(*sys.argv[1:])\n"
# usage: NAME=VALUE... -- SCRIPT ARGUMENTS...   A runner takes no variables, so they travel as arguments.
_WITH_VARIABLES = 'while [ "$1" != -- ]; do export "$1"; shift; done; shift; cd / && exec /bin/sh "$@"'
_NO_PYTHON = 69  # the exit code of start.sh


def write_program(folder: Path) -> None:
    """Copy the program into `folder`, which makes that a bundle."""
    for source in _SOURCE.rglob("*.py"):
        target = folder / source.relative_to(_SOURCE.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    for script in _SOURCE.glob("*.sh"):
        shutil.copyfile(script, folder / script.name)
    (folder / "__main__.py").write_text(_MAIN)


def write_request(folder: Path, request: tuple[object, ...]) -> None:
    (folder / protocol.REQUEST_FILE).write_text(json.dumps(request))


class PortableProgram:
    """A copy of the program for one attempt. Its folder is private, since requests hold the passwords of indexes."""

    def __init__(self, job: Job, runner: ContainerRunner | None, folder: Path) -> None:
        self._setup, self._runner, self.folder = job.setup, runner, folder

    def call(
        self,
        command: Literal["probe", "base", "layer"],
        request: tuple[object, ...],
        variables: dict[str, str],
        mounts: Sequence[Mount],
    ) -> Any:
        """Send the command its request, and return the result as parsed JSON. Raise PrepareFailed if it fails.

        TASK_AGENT_PYTHON in `variables` names the interpreter to try first. `mounts` only matter in a container.
        """
        write_request(self.folder, request)
        reply_file = self.folder / protocol.REPLY_FILE
        reply_file.unlink(missing_ok=True)
        assignments = [f"{name}={value}" for name, value in {**variables, "TASK_AGENT_UV": uv_path()}.items()]
        argv = ["/bin/sh", "-c", _WITH_VARIABLES, "sh", *assignments, "--", str(self.folder / "start.sh"), command]
        if self._runner:
            result = self._runner.run(argv, [Mount(self.folder, True), Mount(Path(uv_path())), *mounts])
        else:
            result = self._setup.run(argv, check=False)
        if result.code == _NO_PYTHON:
            raise NoPython(
                "there is no Python 3.6 or later here, and uv could not provide one", "use an image that has Python"
            )
        if result.code:
            raise PrepareFailed(f"building the environment failed with exit code {result.code}; the output is above")
        reply = json.loads(reply_file.read_bytes())
        if "error" in reply:
            error_type = IndexUnreachable if reply["is_network"] else PrepareFailed
            raise error_type(*reply["error"])
        return reply["result"]


@contextmanager
def portable_program(job: Job, runner: ContainerRunner | None) -> Iterator[PortableProgram]:
    """Yield a fresh copy of the program, and delete it afterwards."""
    folder = job.setup.folder.private / "environment"
    remove_tree(folder)
    write_program(folder)
    if runner:
        machine.copy_certificates(job.setup.environment, folder)
    try:
        yield PortableProgram(job, runner, folder)
    finally:
        remove_tree(folder)
