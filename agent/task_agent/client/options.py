"""What a user can ask for when submitting a task."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from task_agent.model.errors import InvalidSpec


class TaskOptions(Struct, frozen=True):
    """The options of `task-agent submit`. Relative paths start at the folder from which the task is submitted.

    Args:
        arguments: A script or a program, and its arguments.
        module: The first argument is a module, as with `python -m`.
        queue: By default `default`, or the only local queue.
        name: The name in listings. By default, the command.
        packages: Requirements to install.
        requirements: A requirements file to use in place of the project's own.
        python: The version of Python, such as "3.12".
        gpus: How many GPUs. By default, what the queue gives.
        image: The container image, on a queue that runs containers.
        env: Variables to set. A value of None passes on the submitter's own.
        repo: The URL or path of a repository to run in place of the folder.
        commit: With `repo`, a commit or a tag.
        branch: With `repo`, a branch.
        links: Files or folders to link to, and leave out of the snapshot.
        in_place: Run in the folder itself, with no snapshot.
        after: Tasks that must complete first.
        timeout_s: Stop each attempt after this long. 0 lifts the queue's limit.
        retries: How many more attempts to make after a failure.
        sweep: Values for each `{KEY}` in the arguments, name and variables. Each combination makes one task.

    Raises:
        InvalidSpec: The options contradict each other, or one is malformed.
    """

    arguments: Sequence[str]
    module: bool = False
    queue: str | None = None
    name: str | None = None
    packages: Sequence[str] = ()
    requirements: str | None = None
    python: str | None = None
    gpus: int | None = None
    image: str | None = None
    env: Mapping[str, str | None] = {}
    repo: str | None = None
    commit: str | None = None
    branch: str | None = None
    links: Sequence[str] = ()
    in_place: bool = False
    after: Sequence[str] = ()
    timeout_s: float | None = None
    retries: int | None = None
    sweep: Mapping[str, Sequence[str]] = {}

    def __post_init__(self) -> None:
        if not self.arguments:
            raise InvalidSpec("the task has no command", "name a script, a module or a program")
        if (self.commit or self.branch) and not self.repo:
            raise InvalidSpec("--commit and --branch choose within --repo", "add --repo URL; `--repo .` is this one")
        if self.repo and self.in_place:
            raise InvalidSpec("--repo and --in-place name different code", "leave one out")
        if self.python and not re.fullmatch(r"3\.\d+(\.\d+)?", self.python):
            raise InvalidSpec(f"--python {self.python} is not a version of Python 3", "write it as in --python 3.12")
        if "CUDA_VISIBLE_DEVICES" in self.env:
            raise InvalidSpec("a task sees the GPUs that are leased for it", "use --gpus N, or another --queue")
