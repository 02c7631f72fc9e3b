"""What a task asks for: code, an environment and a command."""

from enum import StrEnum
from typing import Literal

from task_agent.model.base import Value
from task_agent.model.errors import InvalidSpec


class Snapshot(Value, frozen=True, tag="snapshot"):
    """The submitter's files, byte for byte, as a git tree in one of the daemon's snapshot stores."""

    store: str
    tree: str
    empty_folders: tuple[str, ...] = ()
    # The rest describes the user's repository, from which the checkout's `.git` is made. A plain folder has no head.
    head: str | None = None
    refs: dict[str, str] = {}
    branch: str | None = None
    shallow: tuple[str, ...] = ()
    origin: str | None = None


class Repository(Value, frozen=True, tag="repository"):
    """The first of commit, tag and branch that is set counts; with none, the remote's default branch."""

    url: str
    commit: str = ""
    tag: str = ""
    branch: str = ""
    patch: bytes = b""


class InPlace(Value, frozen=True, tag="in-place"):
    """An existing folder, used as it is and never cleaned."""

    path: str


class Command(Value, frozen=True):
    """`python` puts the environment's interpreter before `args`; `program` looks `args[0]` up on the task's PATH."""

    kind: Literal["python", "program"]
    args: tuple[str, ...]
    launcher: str = ""  # a Python file that is run with `args`, and itself runs them

    def argv(self, python: str) -> list[str]:
        if self.kind == "program":
            return list(self.args)
        return [python, "-u", *([self.launcher] if self.launcher else []), *self.args]


class Provenance(StrEnum):
    """Who last wrote a list that a source stored with a task."""

    WRITTEN = "written"  # a user, or a tool of theirs; no agent has frozen it
    EDITED = "edited"  # a user, after an agent froze it
    FROZEN = "frozen"  # this agent, as a digest proves
    PRESUMED_FROZEN = "presumed-frozen"  # by its form an agent, but nothing proves it

    @property
    def is_freeze(self) -> bool:
        return self in (Provenance.FROZEN, Provenance.PRESUMED_FROZEN)


class InheritedPackages(Value, frozen=True):
    """What the task that submitted this one had installed, frozen."""

    python: str  # "3.11"
    pip: tuple[str, ...]
    conda: tuple[str, ...] = ()


class Requirements(Value, frozen=True):
    """What the task says about its environment. The repository's own files are found after the checkout."""

    python: str | None = None  # "3.11"
    packages: tuple[str, ...] = ()  # --package
    file: str | None = None  # --requirements, relative to the code's root
    recorded: str | None = None  # requirements.txt text that a source stored with the task
    original: str | None = None  # what `recorded` was before an agent froze it
    conda: str | None = None
    conda_original: str | None = None  # what `conda` was before an agent froze it
    conda_export: str | None = None  # a whole exported conda environment, as JSON
    activated: str | None = None  # the interpreter of the submitter's activated environment
    extra: tuple[str, ...] = ()  # added to whichever list wins, unless that names them
    provenance: Provenance = Provenance.WRITTEN  # of `recorded`
    conda_provenance: Provenance = Provenance.WRITTEN
    inherited: InheritedPackages | None = None  # counts where `activated` would


class ContainerRequest(Value, frozen=True):
    image: str = ""
    arguments: tuple[str, ...] = ()
    setup_script: str = ""


class TaskSpec(Value, frozen=True):
    name: str
    command: Command
    code: Snapshot | Repository | InPlace | None = None  # None: an empty folder
    files: dict[str, bytes] = {}  # written below the code's root, unless the code has a file of that name
    links: dict[str, str] = {}  # path below the root -> absolute path on this machine, or one relative to the link
    workdir: str = "."  # relative to the root
    python_path: tuple[str, ...] = ()  # put on PYTHONPATH; absolute, or relative to the root
    requirements: Requirements = Requirements()
    container: ContainerRequest = ContainerRequest()
    environment: dict[str, str] = {}
    secrets: tuple[str, ...] = ()  # masked in the log, besides the variables whose names look secret
    gpus: int | None = None
    timeout_s: float | None = None
    retries: int | None = None
    left_behind: tuple[str, ...] = ()  # some git-ignored paths that the snapshot omits

    @property
    def linked(self) -> list[str]:
        """The paths of this machine that the task's links lead to."""
        return [target for target in self.links.values() if target.startswith("/")]

    @property
    def host_paths(self) -> list[str]:
        in_place = [self.code.path] if isinstance(self.code, InPlace) else []
        return [*in_place, *self.linked]

    def check(self) -> None:
        """Refuses what no process could be given."""
        if not self.command.args:
            raise InvalidSpec("the task has no command", "name a script, a module or a program")
        for name in self.environment:
            if not name or "=" in name:
                raise InvalidSpec(f"{name!r} cannot be a variable's name", "write it as NAME=value")
        texts = (*self.command.args, *self.environment, *self.environment.values(), self.workdir, *self.python_path)
        if any("\0" in text for text in texts):
            raise InvalidSpec("the task's command, folder or variables hold a NUL character", "remove it")
