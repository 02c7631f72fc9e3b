"""Select which of a task's possible lists of pip requirements counts. docs/environments.md gives the order."""

import itertools
import os
import re
from pathlib import Path

from task_agent.backend import Job
from task_agent.envs.portable.lines import name_of, without_options
from task_agent.envs.requirements.lock_files import LOCKS, read_lock
from task_agent.envs.requirements.pip_format import RequirementList, RequirementsParser, parse, read_text
from task_agent.envs.requirements.pyproject import read_inline, read_pyproject, workspace_root
from task_agent.envs.requirements.recorded import read_recorded
from task_agent.model.errors import InvalidSpec, PrepareFailed
from task_agent.model.task import Provenance
from task_agent.node.disk.files import path_inside

_FILES = (*LOCKS, "requirements.txt", "pyproject.toml")
FIXED_SOURCES = (*_FILES, "script")


def select_lists(job: Job) -> list[RequirementList]:
    """Return the list that counts, if there is one. A frozen list is followed by its original, as a fallback."""
    asked, source = job.spec.requirements, job.queue.packages.source
    if source == "none":
        return []
    if source in FIXED_SOURCES:
        wanted = _inline(job) if source == "script" else _from_files(job, (source,))
        if wanted:
            return [wanted]
        hint = "add it to the task's code, or change packages.source for the queue"
        raise InvalidSpec(f"the queue takes requirements from {source}, and the task has none there", hint)
    if asked.packages or asked.file:
        return [_from_options(job)]
    if source == "project":
        wanted = _from_files(job, (*LOCKS, "pyproject.toml"))
        if wanted:
            return [wanted]
    if source == "original" and asked.original:
        return [_original(job)]
    if source != "repository" and asked.recorded and asked.recorded.strip():
        return _recorded_and_fallback(job)
    wanted = _inline(job) or _from_files(job, _FILES) or _inherited(job)
    if not (wanted or asked.activated):
        wanted = _from_setuptools(job)
    return [wanted] if wanted else []


def remarks_on_misnamed_files(job: Job) -> list[str]:
    """For a task with no list, return a remark on each file that looks meant as one."""
    files = (file for folder in project_folders(job) for file in sorted(folder.glob("[Rr][Ee][Qq]*.*")))
    names = (os.path.relpath(file, job.root) for file in files if file.suffix.lower() in (".txt", ".in"))
    return [f"{name} is not read: call it requirements.txt, or name it with --requirements" for name in names]


def project_folders(job: Job) -> list[Path]:
    """Return the folders in which the project's own files are looked for, nearest to the script first."""
    script = _script(job)
    starts = [script.parent, job.cwd] if script else [job.cwd]
    found = {folder for start in starts for folder in (start, *start.parents) if folder.is_relative_to(job.root)}
    return sorted(found | {job.root}, key=lambda folder: (-len(folder.parts), folder != starts[0]))


def _script(job: Job) -> Path | None:
    """Return the Python file that the task runs, if it runs one."""
    command = job.spec.command
    path = Path(os.path.normpath(job.cwd / command.args[0])) if command.kind == "python" and command.args else None
    return path if path and os.path.isfile(path) else None


def _from_options(job: Job) -> RequirementList:
    """Return the list that --requirements and --package give."""
    asked = job.spec.requirements
    source = " and ".join(filter(None, [asked.file, "--package" if asked.packages else ""]))
    wanted = parse("\n".join(asked.packages), "--package", job.root, job.setup.environment, job.cwd)
    if asked.file:
        path = path_inside(job.root, asked.file, "the requirements file")
        if path.suffix in (".yml", ".yaml"):
            raise InvalidSpec(f"{asked.file} is a conda environment", "submit the task to a queue with backend = conda")
        if path.name in (*LOCKS, "pyproject.toml") and path.is_file():
            return _merge(_project_file(job, path, path.parent), wanted, source)
        return _merge(_requirements_file(job, path), wanted, source)
    return wanted


def _recorded_and_fallback(job: Job) -> list[RequirementList]:
    """Return the task's recorded list and, if an agent froze that, the original to fall back to."""
    asked = job.spec.requirements
    from_conda = asked.conda or None
    if not from_conda and asked.provenance is Provenance.EDITED:
        from_conda = ""  # any line of its conda block may be the user's
    wanted = _with_hints(job, read_recorded(job, asked.recorded or "", "the task's recorded list", from_conda))
    # Only then are these versions known to have run together, whatever they say of each other.
    wanted.complete = wanted.fall_back_always = asked.provenance is Provenance.FROZEN
    if not (asked.provenance.is_freeze and asked.original):
        return [wanted]
    try:
        original = _original(job)
    except InvalidSpec:  # a list that is only a fallback must not fail the task
        return [wanted]
    if asked.provenance is Provenance.PRESUMED_FROZEN and not wanted.local:
        # Poetry and older pips freeze the repository's own package as a bare pin, which must not go to an index.
        wanted.local = original.local
    return [wanted, original]


def _original(job: Job) -> RequirementList:
    asked = job.spec.requirements
    return _with_hints(job, read_recorded(job, asked.original or "", "the task's original list", asked.conda_original))


def _with_hints(job: Job, wanted: RequirementList) -> RequirementList:
    """Add the repository's pins to a recorded list, which may name only what the script imports."""
    try:
        own = _from_files(job, _FILES) or RequirementList(source=None)
    except (InvalidSpec, PrepareFailed) as error:
        wanted.remarks.append(f"the repository's pins are not used: {error.message}")
        return wanted
    named = set(map(name_of, wanted.lines))
    pins = (
        re.sub(r"\[.*?\]", "", without_options(line))
        for line in own.lines + own.constraints + own.hints
        if "@" not in line
    )
    wanted.hints = [pin for pin in pins if name_of(pin) not in {*named, "", pin}]
    return wanted


def _inline(job: Job) -> RequirementList | None:
    script = _script(job)
    return read_inline(job, script) if script else None


def _from_files(job: Job, names: tuple[str, ...]) -> RequirementList | None:
    """Read the first file with one of these names that lists requirements, in the nearest folder that has one."""
    places = project_folders(job)
    for folder, name in itertools.product(places, names):
        path = _uv_lock_path(job, folder) if name == "uv.lock" else folder / name
        if not os.path.lexists(path) or path.is_dir():  # a broken link fails the task
            continue
        if path.name == "requirements.txt":
            candidates = (place / name for place in reversed(places))
            files = [file for file in candidates if os.path.lexists(file) and not file.is_dir()]
            wanted, *nearer = (_requirements_file(job, file) for file in files)
            for other in nearer:
                wanted = _merge(wanted, other, f"{wanted.source} and {other.source}")
            return wanted
        wanted = _project_file(job, path, folder)
        if path.name in LOCKS or wanted.lines or wanted.local:
            return wanted
    return None


def _uv_lock_path(job: Job, folder: Path) -> Path:
    """Return where the project's uv.lock would be. A workspace has one for all its members."""
    if folder != job.root and (folder / "pyproject.toml").is_file():
        folder = workspace_root(job, folder)
    return folder / "uv.lock"


def _inherited(job: Job) -> RequirementList | None:
    """Return the packages of the task that submitted this one, if a task did."""
    inherited = job.spec.requirements.inherited
    if not inherited:
        return None
    wanted = parse("\n".join(inherited.pip), "the submitting task's environment", job.root)
    wanted.complete, wanted.python = True, f"=={inherited.python}.*"
    return wanted


def _from_setuptools(job: Job) -> RequirementList | None:
    for path in (folder / name for folder in project_folders(job) for name in ("setup.py", "setup.cfg")):
        if path.is_file() and "install_requires" in read_text(path):
            return parse("-e .", os.path.relpath(path, job.root), job.root, folder=path.parent)
    return None


def _requirements_file(job: Job, path: Path) -> RequirementList:
    reader = RequirementsParser(RequirementList(os.path.relpath(path, job.root)), job.root, job.setup.environment)
    reader.read_file(path)
    return reader.wanted


def _project_file(job: Job, path: Path, folder: Path) -> RequirementList:
    return read_lock(job, path, folder) if path.name in LOCKS else read_pyproject(job, path)


def _merge(wanted: RequirementList, other: RequirementList, source: str) -> RequirementList:
    """Add `other` to `wanted` and return that. For the same package, the lines of `other` win."""
    named = set(map(name_of, other.lines)) - {""}
    for lines in (wanted.lines, wanted.constraints, wanted.overrides):
        lines[:] = [line for line in lines if name_of(line) not in named]
    for field in ("lines", "local", "options", "constraints", "optional", "remarks", "substitutions"):
        getattr(wanted, field).extend(getattr(other, field))
    # A lock's pins would override what the added packages need.
    wanted.source, wanted.complete = source, wanted.complete and not (other.lines or other.local)
    return wanted
