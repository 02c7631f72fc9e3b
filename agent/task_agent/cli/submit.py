"""`run` and `submit`."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from task_agent.cli.follow_ups import Parent
from task_agent.cli.output import say
from task_agent.cli.task_options import TaskOptions, task_options
from task_agent.client import Client, IfStopped
from task_agent.code.project import below, find_project
from task_agent.code.snapshot import Snapshotter
from task_agent.model.errors import InvalidSpec
from task_agent.model.sweeps import placeholders
from task_agent.model.task import Command, InPlace, Repository, Snapshot, TaskSpec
from task_agent.protocol.messages import Submit

# Everything after the script's name is the script's.
_SETTINGS = {"allow_interspersed_args": False}


@click.command(context_settings=_SETTINGS)
@task_options
def run(**options: Any) -> None:
    """Run a task from the current folder, and watch it.

    The task gets a snapshot of the project, edits and untracked files included, and an environment built for it. Its
    output goes to stdout, and its exit code is this command's. Ctrl-C aborts it; closing the terminal does not.

    \b
      task-agent run train.py --lr 0.1
      task-agent run --gpus 2 -m torch.distributed.run --nproc-per-node 2 train.py
      task-agent run --link data -- make evaluate
    """
    from task_agent.cli.following import follow_to_the_end

    client = Client(if_stopped=IfStopped.START, notify=say)
    sys.exit(follow_to_the_end(client, _submit(client, TaskOptions(**options))))


@click.command(context_settings=_SETTINGS)
@task_options
def submit(**options: Any) -> None:
    """Queue a task as `run` does, and print its id.

    \b
      task-agent submit --sweep lr=0.1,0.01 --sweep seed=1,2,3 train.py --lr {lr} --seed {seed}
      task-agent submit --after "$(task-agent submit train.py)" evaluate.py
    """
    click.echo("\n".join(_submit(Client(if_stopped=IfStopped.START, notify=say), TaskOptions(**options))))


def _submit(client: Client, options: TaskOptions) -> tuple[str, ...]:
    parent = Parent.find(client.paths)
    if parent:
        options = replace(options, arguments=parent.own_program(options.arguments))
    spec, grid, cwd = options.spec(), options.grid(), Path.cwd()
    for key in grid:
        if not any(placeholders((key,)).search(text) for text in (*spec.command.args, *spec.environment.values())):
            say(f"no argument holds {{{key}}}, so the tasks of the sweep differ only in their names")

    project = None if options.repo else find_project(cwd)

    def send(spec: TaskSpec, packs: tuple[str, ...] = (), builds_on: Snapshot | None = None) -> tuple[str, ...]:
        spec = parent.hand_over(spec) if parent else spec
        token, root = os.urandom(16).hex(), project and os.fsencode(project.root).decode(errors="replace")
        request = Submit(token, spec, options.queue, options.after, grid, packs, builds_on, root, _real_paths(spec))
        return _send_or_take_back(client, request)

    if project is None:
        assert options.repo
        url = os.path.abspath(options.repo) if os.path.exists(options.repo) else options.repo
        spec = _with_requirements(_with_links(spec, options, None), options.requirements, None)
        return send(replace(spec, code=Repository(url, commit=options.commit, branch=options.branch)))
    script = options.script
    if script and not placeholders(tuple(grid)).search(script) and not os.path.isfile(script):
        raise InvalidSpec(f"there is no file {script} in {cwd}", "check the name, or cd to the project")
    spec = replace(spec, workdir=os.path.relpath(cwd, project.root))
    spec = _with_requirements(_with_links(spec, options, project.root), options.requirements, project.root)
    if options.in_place:
        if spec.files:
            raise InvalidSpec(f"--requirements {options.requirements} is outside the project", "copy it in")
        return send(replace(spec, code=InPlace(str(project.root)), links={}))
    return Snapshotter(client.paths, project).submit(*_for_snapshot(spec, script, project.root), send)


def _send_or_take_back(client: Client, request: Submit) -> tuple[str, ...]:
    """After a Ctrl-C the daemon may have the request all the same. Repeating it is how to learn the ids to abort."""
    try:
        submitted = client._call_and_wait(request)
    except KeyboardInterrupt:
        Client(client.paths).abort(Client(client.paths)._call(request).ids)
        raise
    for note in submitted.notes:
        say(note)
    return submitted.ids


def _real_paths(spec: TaskSpec) -> tuple[str, ...]:
    """Where the paths in its arguments and variables lead through links, which may be into another task's files."""
    words = (
        word
        for text in (*spec.command.args, *spec.environment.values())
        for word in (text, *re.split(r"[\s=:,]", text))
    )
    base = os.path.join(spec.code.path, spec.workdir) if isinstance(spec.code, InPlace) else ""
    paths = {os.path.join(base, word) for word in words if word.startswith("/") or (base and word)}
    real = {os.path.realpath(path) for path in paths} - paths
    return tuple(os.fsencode(path).decode(errors="replace") for path in real)


def _for_snapshot(spec: TaskSpec, script: str | None, root: Path) -> tuple[TaskSpec, list[str]]:
    """The spec with nothing that leads back to the submitter's copy of the project, and the files that it names."""
    if spec.requirements.activated:
        spec = replace(spec, python_path=_editable_folders(spec.requirements.activated, root))
    named = [spec.requirements.file] if spec.requirements.file and not spec.files else []
    if script and os.path.isfile(script):
        if (relative := below(root, script)) is None:
            raise InvalidSpec(f"{script} is outside the project, {root}", "cd to its folder, or use --in-place")
        named.append(relative)
        if os.path.isabs(script) or ".." in script:
            args = (os.path.relpath(relative, spec.workdir) if arg == script else arg for arg in spec.command.args)
            spec = replace(spec, command=Command(spec.command.kind, tuple(args)))
    return spec, named


def _with_links(spec: TaskSpec, options: TaskOptions, root: Path | None) -> TaskSpec:
    """A path outside the project appears under its own name in the working folder. With --repo there is no `root`."""
    links: dict[str, str] = {}
    for link in options.links:
        name = below(root or Path.cwd(), link) or os.path.join(spec.workdir, os.path.basename(os.path.abspath(link)))
        name, target = os.path.normpath(name), os.path.realpath(link)
        if name in (".", spec.workdir):
            raise InvalidSpec(f"--link {link} is the project itself", "use --in-place")
        # What the task would find under that name without this link.
        there = links.get(name) or (root and os.path.lexists(root / name) and os.path.realpath(root / name))
        if there != target and (there or options.in_place):
            problem = f"--link {link} would take the place of {there}" if there else "--in-place makes no links"
            raise InvalidSpec(problem, f"give it a name in the project (ln -s {target} NAME), and --link that")
        links[name] = target
    return replace(spec, links=links)


def _with_requirements(spec: TaskSpec, file: str | None, root: Path | None) -> TaskSpec:
    """A file outside the project is sent along. With --repo, one that is not here is the repository's."""
    if not file:
        return spec
    if not os.path.isfile(file):
        if root:
            raise InvalidSpec(f"--requirements {file}: there is no such file", "check the name")
    elif root and (relative := below(root, file)):
        file = relative
    else:
        contents = Path(file).read_bytes()
        if root:
            _refuse_nested_lists(file, contents)
        # Named by its contents: a follow-up's snapshot holds its parent's file, which would stand in for this one.
        file = f".task-agent-requirements-{hashlib.sha256(contents).hexdigest()[:8]}{Path(file).suffix}"
        spec = replace(spec, files={file: contents})
    return replace(spec, requirements=replace(spec.requirements, file=file))


def _refuse_nested_lists(file: str, contents: bytes) -> None:
    """A list that is sent by itself would include the task's files in place of those beside it."""
    for name in re.findall(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[=\s]*([^/\s]\S*)", os.fsdecode(contents)):
        if os.path.isfile(os.path.join(os.path.dirname(file), name)):
            problem = f"--requirements {file} is outside the project, and includes {name}"
            raise InvalidSpec(problem, "copy both into the project")


def _editable_folders(python: str, root: Path) -> tuple[str, ...]:
    """Where an environment's `pip install -e` finds packages in the project. The task must find its own copies."""
    found: list[Path] = []
    for packages in Path(python).parents[1].glob("lib/python*/site-packages"):
        for file in packages.glob("*.pth"):
            found += map(Path, file.read_text(errors="replace").splitlines())
        for file in packages.glob("__editable__*_finder.py"):
            mapping = re.search(r"^MAPPING\b.*", file.read_text(errors="replace"), re.MULTILINE)
            found += (Path(path).parent for path in re.findall(r"'[^'.]+': '([^']+)'", mapping[0] if mapping else ""))
    own = (path for path in found if path.is_relative_to(root) and "site-packages" not in path.parts)
    return tuple(dict.fromkeys(str(path.relative_to(root)) for path in own))
