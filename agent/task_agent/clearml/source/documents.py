"""Turning a server's task document into a TaskSpec. Every field is a user's text, and may hold anything."""

import ast
import hashlib
import posixpath
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.in_task.launch import INJECTED
from task_agent.clearml.source.api import Json
from task_agent.clearml.source.package_lists import Lines, PackageLists, read_lists, text_of
from task_agent.config.tree import get
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import Command, ContainerRequest, InPlace, Repository, Requirements, TaskSpec

MAX_DIFF_BYTES = 32 << 20
OVERSIZED = "# WARNING! git diff too large"
DIFF_ARTIFACT = "auxiliary_git_diff"
EDIT = "correct it in the task's Execution tab, and enqueue the task again"
_SCRIPT_NAME = re.compile(r"\.(py|ipynb|sh|bash|zsh)$")


class _Script(Struct):
    binary: str = ""
    repository: str = ""
    version_num: str = ""
    tag: str = ""
    branch: str = ""
    working_dir: str = ""
    entry_point: str = ""
    diff: str = ""
    requirements: PackageLists = msgspec.field(default_factory=PackageLists)


class _Container(Struct):
    image: str = ""
    arguments: Lines = ""
    setup_shell_script: Lines = ""


class _Artifact(Struct):
    key: str = ""
    uri: str = ""
    hash: str = ""


class _Parameter(Struct):
    value: str | int | float | bool = ""


class _Document(Struct):
    name: str = ""
    script: _Script = msgspec.field(default_factory=_Script)
    container: _Container = msgspec.field(default_factory=_Container)


def read_document(
    task: Json, options: ClearmlOptions, launcher: Path, download: Callable[[str, int], bytes]
) -> TaskSpec:
    """Return the spec that a task document describes.

    Args:
        task: The document, as `tasks.get_by_id` returns it.
        options: The `clearml` section of the queue.
        launcher: Where the task will find in_task/launch.py.
        download: Returns the file at a URL, up to a number of bytes. It is called for an oversized diff.

    Raises:
        InvalidSpec: The document cannot be run.
    """
    document = _convert(task, _Document)
    script, container = document.script, document.container
    binary = re.split(r"[/\\]", script.binary.strip())[-1]
    shell = binary if binary in ("bash", "sh", "zsh") else None
    args, workdir, saved_as = _entry_point(script, shell)
    runs_file = args[0] not in ("-m", "-c")
    diff = b"" if options.code_folder else _diff(task, script, download)
    is_patch = diff.startswith((b"diff ", b"Submodule ", b"--- a/"))

    code: Repository | InPlace | None = None
    files = {}
    if options.code_folder:
        code = InPlace(options.code_folder)
    elif url := script.repository.strip():
        refs = (script.version_num.strip(), script.tag.strip(), script.branch.strip())
        code = Repository(url, *refs, patch=diff.removesuffix(b"\n") + b"\n" if is_patch else b"")
    elif is_patch:
        raise InvalidSpec("the task has uncommitted changes, but no repository to apply them to", EDIT)
    workdir = _below_root(workdir, "working folder") if code else "."
    if diff.strip() and not is_patch:  # the field holds the script itself
        if code is None:
            saved_as = posixpath.basename(saved_as)
            args[0] = _as_file(saved_as) if runs_file else args[0]
        elif saved_as.endswith(".py"):
            _require_python(diff)
        files[_below_root(posixpath.join(workdir, saved_as), "entry point")] = diff

    notebook = runs_file and args[0].endswith(".ipynb")
    injected = INJECTED in diff and (is_patch or b"__future__" in diff)
    script_folder = posixpath.normpath(posixpath.join(workdir, posixpath.dirname(args[0]) if runs_file else ""))
    python_path = ["."] if options.root_python_path else [workdir, script_folder]
    needs_launcher = notebook or (runs_file and injected) or (args[0] == "-m" and "$" in script.entry_point)
    python = Command("python", tuple(args), str(launcher) if needs_launcher else "")
    return TaskSpec(
        name=document.name,
        command=Command("program", (shell, *args)) if shell else python,
        code=code,
        files=files,
        workdir=workdir,
        python_path=tuple(dict.fromkeys([*filter(_is_below_root, python_path), *options.extra_python_path])),
        requirements=_requirements(script.requirements, binary, notebook),
        container=ContainerRequest(
            container.image.strip(),
            tuple(_split(container.arguments, "container arguments")),
            text_of(container.setup_shell_script) or "",
        ),
        environment=_environment(task) if options.task_environment else {},
    )


def _convert(value: Any, kind: Any, where: str = "") -> Any:
    """Convert part of a document to `kind`, treating null as absent. `where` is its path, for the error."""

    def without_nulls(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: without_nulls(inner) for key, inner in item.items() if inner is not None}
        return [without_nulls(inner) for inner in item] if isinstance(item, list) else item

    try:
        return msgspec.convert(without_nulls(value), kind)
    except msgspec.ValidationError as error:
        raise InvalidSpec(f"the task document is malformed: {str(error).replace('`$', f'`${where}')}", EDIT) from None


def _entry_point(script: _Script, shell: str | None) -> tuple[list[str], str, str]:
    """Return the interpreter's arguments, the working folder, and the file name for a script stored in the task."""
    entry, workdir = script.entry_point.strip(), script.working_dir.strip()
    untitled = "untitled.sh" if shell else "untitled.py"
    if "\0" in entry + workdir:
        raise InvalidSpec("the entry point or the working folder holds a NUL character", EDIT)
    if re.match(r"-[mc]\s", entry):
        workdir, _, saved_as = workdir.partition(":")
        text = entry[2:].strip()
        is_quoted = text[0] == text[-1] in "'\"" and len(_split(text, "entry point")) == 1
        args = _split(entry, "entry point") if entry[1] == "m" or is_quoted else ["-c", text]
        return args, workdir, saved_as or untitled
    file_and_folder = re.fullmatch(r"([^\s:]+):(\S+)", entry)
    if file_and_folder and not workdir:
        entry, workdir = file_and_folder.groups()
    if not (entry or script.diff.strip()):
        raise InvalidSpec("the task has no entry point and no script", EDIT)
    # "train.py --config base.py" is a file and its arguments; "my train.py" is one file.
    is_one_file = _SCRIPT_NAME.search(entry) and not any(map(_SCRIPT_NAME.search, entry.split()[:-1]))
    file, *arguments = [entry] if is_one_file else _split(entry, "entry point") or [untitled]
    return [_as_file(file), *arguments], workdir, file


def _as_file(name: str) -> str:
    """Keep the interpreter from taking a file's name for an option."""
    return f"./{name}" if name.startswith("-") else name


def _is_below_root(path: str) -> bool:
    return posixpath.normpath(path).split("/")[0] not in ("", "..")


def _below_root(path: str, what: str) -> str:
    if not _is_below_root(path):
        raise InvalidSpec(f"the {what} {path!r} points outside the task's folder", EDIT)
    return posixpath.normpath(path)


def _split(text: Lines, what: str) -> list[str]:
    try:
        return shlex.split(text) if isinstance(text, str) else text
    except ValueError as error:
        raise InvalidSpec(f"the task's {what} cannot be split into words: {error}", EDIT) from None


def _diff(task: Json, script: _Script, download: Callable[[str, int], bytes]) -> bytes:
    """Return the uncommitted changes, downloading them if they were too large for the document."""
    if not script.diff.startswith(OVERSIZED):
        return script.diff.encode()
    artifacts = _convert(get(task, "execution.artifacts", []), list[_Artifact], ".execution.artifacts")
    hint = "commit the changes and run the script again; or clear Uncommitted Changes, to run without them"
    for artifact in artifacts:
        if artifact.key == DIFF_ARTIFACT:
            diff = download(artifact.uri, MAX_DIFF_BYTES)
            if artifact.hash not in ("", hashlib.sha256(diff).hexdigest()):
                raise InvalidSpec("the artifact auxiliary_git_diff is not what was uploaded: its hash differs", hint)
            return diff
    raise InvalidSpec(
        "the task's uncommitted changes were too large to store, and it lacks the artifact auxiliary_git_diff that "
        "held them (a reset deletes artifacts, and a clone needs its original's)",
        hint,
    )


def _require_python(source: bytes) -> None:
    """Reject text that is neither a patch nor Python, such as the output of an external diff tool.

    Only an error in the first lines counts. A later one may be syntax of a newer Python than the agent's.
    """
    with suppress(ValueError, RecursionError, MemoryError):
        try:
            ast.parse(source)
        except SyntaxError as error:
            if (error.lineno or 0) <= 3:
                raise InvalidSpec(
                    "the task's uncommitted changes are not a patch, and not a Python script either",
                    "if git has diff.external or color.diff=always set, unset it and run the script again",
                ) from None


def _requirements(lists: PackageLists, binary: str, notebook: bool) -> Requirements:
    version = re.match(r"python(\d+\.\d+)", binary)
    extra = ("nbconvert", "ipython") if notebook else ()
    return msgspec.structs.replace(read_lists(lists), python=version[1] if version else None, extra=extra)


def _environment(task: Json) -> dict[str, str]:
    """Return the variables in the task's hyperparameter section `Environment`."""
    section = get(task, "hyperparams.Environment") or {}
    parameters = _convert(section, dict[str, _Parameter], ".hyperparams.Environment")
    variables = {name: str(parameter.value) for name, parameter in parameters.items()}
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise InvalidSpec(f"the parameter Environment/{name!r} cannot be an environment variable", "remove it")
    return variables
