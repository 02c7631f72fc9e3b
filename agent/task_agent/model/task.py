"""What a task asks for: code, an environment and a command."""

from enum import StrEnum
from typing import Literal

from task_agent.model.base import Value
from task_agent.model.errors import InvalidSpec


class Snapshot(Value, frozen=True, tag="snapshot"):
    """The submitter's files, byte for byte, as a git tree in one of the daemon's snapshot stores.

    The fields from `head` on describe the submitter's repository, from which the checkout's `.git` is made.

    Attributes:
        store: The name of the project's store.
        tree: The id of the tree.
        empty_folders: Folders to create, since git does not store empty ones.
        head: The commit that was checked out. None for a plain folder.
        refs: Full names of refs, and the ids that they point to.
        branch: The branch that was checked out.
        shallow: The commits at which the history is cut off.
        origin: The URL of the remote `origin`.
    """

    store: str
    tree: str
    empty_folders: tuple[str, ...] = ()
    head: str | None = None
    refs: dict[str, str] = {}
    branch: str | None = None
    shallow: tuple[str, ...] = ()
    origin: str | None = None


class Repository(Value, frozen=True, tag="repository"):
    """Code from a git server. The first of `commit`, `tag` and `branch` that is set applies, else the default.

    Attributes:
        url: Where to fetch it from.
        commit: A full or abbreviated commit id.
        tag: The name of a tag.
        branch: The name of a branch.
        patch: Uncommitted changes, in the form of `git diff`.
    """

    url: str
    commit: str = ""
    tag: str = ""
    branch: str = ""
    patch: bytes = b""


class InPlace(Value, frozen=True, tag="in-place"):
    """Code in an existing folder, which is used as it is and never cleaned up."""

    path: str


class Command(Value, frozen=True):
    """What a task runs.

    Attributes:
        kind: With `python`, `args` go to the environment's interpreter. With `program`, `args[0]` is looked up on the
            task's PATH.
        args: The arguments.
        launcher: A Python file that gets `args` and runs them itself, if the source needs one.
    """

    kind: Literal["python", "program"]
    args: tuple[str, ...]
    launcher: str = ""

    def argv(self, python: str) -> list[str]:
        """Return the whole command line, given the path of the environment's interpreter."""
        if self.kind == "program":
            return list(self.args)
        return [python, "-u", *([self.launcher] if self.launcher else []), *self.args]


class Provenance(StrEnum):
    """Who last wrote a package list that a source stored with a task."""

    WRITTEN = "written"  # a user, or a tool of theirs; no agent has frozen it
    EDITED = "edited"  # a user, after an agent froze it
    FROZEN = "frozen"  # this agent, as a digest proves
    PRESUMED_FROZEN = "presumed-frozen"  # it looks like an agent's, but nothing proves it

    @property
    def is_freeze(self) -> bool:
        """Whether the list records what an earlier run had installed, as opposed to what a user asked for."""
        return self in (Provenance.FROZEN, Provenance.PRESUMED_FROZEN)


class InheritedPackages(Value, frozen=True):
    """The pinned packages of the task that submitted this one."""

    python: str  # "3.11"
    pip: tuple[str, ...]
    conda: tuple[str, ...] = ()


class Requirements(Value, frozen=True):
    """What a task itself says about its environment. The project's own files are read later, from the checkout.

    Attributes:
        python: The version of Python, such as "3.11".
        packages: Requirement lines from `--package`.
        file: The file from `--requirements`, relative to the code's root.
        recorded: The text of a requirements.txt that a source stored with the task.
        original: What `recorded` was before an agent froze it.
        conda: The conda packages that a source stored with the task.
        conda_original: What `conda` was before an agent froze it.
        conda_export: A whole exported conda environment, as JSON.
        activated: The interpreter of the submitter's activated environment.
        extra: Requirement lines to add to whichever list is chosen, unless it already names their packages.
        provenance: Who last wrote `recorded`.
        conda_provenance: Who last wrote `conda`.
        inherited: For a task submitted by another task, its parent's packages. They take the place of `activated`.
    """

    python: str | None = None
    packages: tuple[str, ...] = ()
    file: str | None = None
    recorded: str | None = None
    original: str | None = None
    conda: str | None = None
    conda_original: str | None = None
    conda_export: str | None = None
    activated: str | None = None
    extra: tuple[str, ...] = ()
    provenance: Provenance = Provenance.WRITTEN
    conda_provenance: Provenance = Provenance.WRITTEN
    inherited: InheritedPackages | None = None


class ContainerRequest(Value, frozen=True):
    """The container that a task asks for. Backends that do not run images ignore it.

    Attributes:
        image: The image. Empty means the queue's.
        arguments: Arguments in the form of `docker run`. They come from the task, so they are not trusted.
        setup_script: A shell script to run in the container before the command.
    """

    image: str = ""
    arguments: tuple[str, ...] = ()
    setup_script: str = ""


class TaskSpec(Value, frozen=True):
    """Everything that a task asks for. The root is the top folder of its code.

    Attributes:
        name: What `ls` calls it.
        command: What to run.
        code: Where its code comes from. None means an empty folder.
        files: Files to write below the root, by path, unless the code already has them.
        links: Symbolic links to make: a path below the root, and a target that is absolute or relative to the link.
        workdir: The command's working folder, relative to the root.
        python_path: Folders to put on PYTHONPATH, absolute or relative to the root.
        requirements: Its Python and its packages.
        container: Its image.
        environment: Its own variables.
        secrets: Values to mask in its log, besides those of variables whose names look secret.
        gpus: How many GPUs it needs. None leaves that to the queue.
        timeout_s: Overrides the queue's `timeout`.
        retries: Overrides the queue's `retries`.
        left_behind: Some of the git-ignored paths that the snapshot omits, for a hint if the task fails.
    """

    name: str
    command: Command
    code: Snapshot | Repository | InPlace | None = None
    files: dict[str, bytes] = {}
    links: dict[str, str] = {}
    workdir: str = "."
    python_path: tuple[str, ...] = ()
    requirements: Requirements = Requirements()
    container: ContainerRequest = ContainerRequest()
    environment: dict[str, str] = {}
    secrets: tuple[str, ...] = ()
    gpus: int | None = None
    timeout_s: float | None = None
    retries: int | None = None
    left_behind: tuple[str, ...] = ()

    @property
    def linked(self) -> list[str]:
        """The absolute paths that the task's links point to."""
        return [target for target in self.links.values() if target.startswith("/")]

    @property
    def host_paths(self) -> list[str]:
        """The paths outside its own folder that the task uses: `linked`, and its code if that is used in place."""
        in_place = [self.code.path] if isinstance(self.code, InPlace) else []
        return [*in_place, *self.linked]

    def check(self) -> None:
        """Raise InvalidSpec unless the command, its folder and its variables can be passed to a process."""
        if not self.command.args:
            raise InvalidSpec("the task has no command", "name a script, a module or a program")
        for name in self.environment:
            if not name or "=" in name:
                raise InvalidSpec(f"{name!r} cannot be a variable's name", "write it as NAME=value")
        texts = (*self.command.args, *self.environment, *self.environment.values(), self.workdir, *self.python_path)
        if any("\0" in text for text in texts):
            raise InvalidSpec("the task's command, folder or variables hold a NUL character", "remove it")
