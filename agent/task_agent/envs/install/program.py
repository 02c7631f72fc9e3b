"""Handing the portable program its orders, on this machine or in a container."""

import importlib.util
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.envs import machine
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.portable.cache.downloads import DownloadCache
from task_agent.model.errors import PrepareFailed
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.cache.uv import uv_path
from task_agent.node.disk.files import remove_tree

_SOURCE = Path(__file__).parent.with_name("portable")
_MAIN = "import sys\nfrom portable.main import main\nmain(*sys.argv[1:])\n"
_NO_PYTHON = 69


class IndexUnreachable(PrepareFailed):
    """An index or a channel cannot be reached, or refuses the login."""


class NoPython(PrepareFailed):
    """There is no interpreter at all."""


def spare_pip() -> Path | None:
    spec = importlib.util.find_spec("pip")
    return Path(spec.origin).parent if spec and spec.origin else None


def write_program(folder: Path) -> None:
    for source in _SOURCE.rglob("*.py"):
        target = folder / source.relative_to(_SOURCE.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    for script in _SOURCE.glob("*.sh"):
        shutil.copyfile(script, folder / script.name)
    (folder / "__main__.py").write_text(_MAIN)


class PortableProgram:
    """One call of it. Its folder is private, since orders hold the passwords of indexes."""

    def __init__(self, job: Job, runner: ContainerRunner | None, folder: Path) -> None:
        self._setup, self._runner, self.folder = job.setup, runner, folder

    def call(self, verb: str, orders: dict[str, Any], variables: dict[str, str], mounts: Sequence[Mount]) -> Any:
        """`variables` may name the interpreter, as TASK_AGENT_PYTHON."""
        (self.folder / "orders.json").write_text(json.dumps(orders))
        answer_file = self.folder / "answer.json"
        answer_file.unlink(missing_ok=True)
        assignments = [f"{name}={value}" for name, value in {**variables, "TASK_AGENT_UV": uv_path()}.items()]
        script = 'while [ "$1" != -- ]; do export "$1"; shift; done; shift; cd / && exec /bin/sh "$@"'
        argv = ["/bin/sh", "-c", script, "sh", *assignments, "--", str(self.folder / "start.sh"), verb]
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
        answer = json.loads(answer_file.read_bytes())
        if isinstance(answer, dict):
            raise (IndexUnreachable if answer["network"] else PrepareFailed)(answer["error"], answer["hint"])
        return answer


@contextmanager
def downloads_in(setup: Setup, entry: CacheEntry, waiting_for: str, shared: bool) -> Iterator[DownloadCache]:
    """Hold the entry that is an installer's cache."""
    with setup.lock(entry.lock, waiting_for, shared):
        entry.touch()
        yield DownloadCache(entry.path, setup.say, setup.check)


@contextmanager
def program(job: Job, runner: ContainerRunner | None) -> Iterator[PortableProgram]:
    folder = job.setup.folder.private / "environment"
    remove_tree(folder)
    write_program(folder)
    if runner:
        machine.copy_certificates(job.setup.environment, folder)
    try:
        yield PortableProgram(job, runner, folder)
    finally:
        remove_tree(folder)
