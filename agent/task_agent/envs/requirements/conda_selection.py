"""Select which of a task's possible conda lists counts, and its fallbacks. docs/conda.md gives the order."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement

from task_agent.backend import InvalidSpec, Job
from task_agent.envs.portable.lines import canonical
from task_agent.envs.requirements.conda_specs import InstalledPackages, is_installed, is_pinned, spec_name, spec_version
from task_agent.envs.requirements.pip_format import read_text
from task_agent.envs.requirements.recorded import split_at_conda_block
from task_agent.envs.requirements.selection import project_folders
from task_agent.model.task import Provenance, Requirements
from task_agent.node.disk.files import path_inside

_FILES = ("environment.yml", "environment.yaml")
_RECORDED_BY_RELEASE = ("python", "cudatoolkit", "cuda-toolkit")  # as 11.3 for 11.3.1


class CondaList(NamedTuple):
    """What a task asks of conda, and what it leaves to pip.

    Attributes:
        source: Where the list is from, for the log. None if the task has no conda list.
        for_pip: The task's requirements, without what conda provides.
        specs: The conda packages.
        channels: Where to look for them, in order.
        variables: The environment variables that the list sets.
        pip_section: An environment file's `pip:` section, if that is the pip list that counts.
        folder: Where the paths in that section start.
    """

    source: str | None
    for_pip: Requirements
    specs: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    pip_section: tuple[str, ...] = ()
    folder: Path | None = None

    @property
    def can_change(self) -> bool:
        """Whether solving it again could give other versions of what it names, Python aside."""
        return any(spec_name(spec) != "python" and not is_pinned(spec) for spec in self.specs)

    def is_met_by(self, packages: InstalledPackages) -> bool:
        """Return whether these packages, each with its version and build, are known to meet all the specs."""
        return all(is_installed(spec, packages) for spec in self.specs)

    def also_from_pip(self, line: str) -> "CondaList":
        """Return the list with one more requirement for pip. A line of the task's for the same package wins."""
        return self._replace(for_pip=replace(self.for_pip, extra=(*self.for_pip.extra, line)))


def select_conda_lists(job: Job, python: str) -> list[CondaList]:
    """Return the list that counts, then those to fall back to. Markers are evaluated for version `python`."""
    asked, source = job.spec.requirements, job.queue.packages.source
    nothing = CondaList(None, asked)
    if source == "none":
        return [nothing]
    if asked.file and asked.file.endswith((".yml", ".yaml")):
        named = path_inside(job.root, asked.file, "the environment file")
        return [_from_file(job, named, replace(asked, file=None, recorded=None, original=None))]
    if source == "original":
        asked = _originals(asked)
    lists = _recorded_lists(asked, python) if source in ("auto", "project", "original") else []
    path = next(filter(os.path.lexists, (folder / name for folder in project_folders(job) for name in _FILES)), None)
    if not (lists or path) and asked.inherited and asked.inherited.conda:
        return [CondaList("the submitting task's environment", asked, asked.inherited.conda)]
    if not lists:
        return [_from_file(job, path, asked) if path else nothing]
    own = None
    try:
        own = _from_file(job, path, asked) if path else None
    except InvalidSpec as error:  # the task's own list counts, so this must not fail it
        job.setup.substituted(f"the project's channels and variables are not used: {error.message}")
    lists += _fallbacks(lists[-1], own, asked, python)
    if own:  # freezing keeps neither of these
        lists = [found._replace(channels=found.channels or own.channels, variables=own.variables) for found in lists]
    return lists


def _originals(asked: Requirements) -> Requirements:
    """Return the requirements with each frozen list as it was before."""
    if asked.original:
        asked = replace(asked, recorded=asked.original, provenance=Provenance.WRITTEN)
    return replace(asked, conda=asked.conda_original, conda_provenance=Provenance.WRITTEN)


def _recorded_lists(asked: Requirements, python: str) -> list[CondaList]:
    """Return the task's exported environment and its conda list, as far as it has them."""
    _, block, _ = split_at_conda_block(asked.recorded or "")
    # A source may let users edit only the pip list. They then edit conda's packages in their block there.
    block_was_edited = asked.provenance is Provenance.EDITED and block.strip()
    lists = [_from_export(asked)] if asked.conda_export and not block_was_edited else []
    specs = _recorded_specs(block if block_was_edited else asked.conda or block, python)
    if specs:
        lists.append(CondaList("the task's recorded conda list", _left_for_pip(asked, specs), specs))
    return lists


def _fallbacks(recorded: CondaList, own: CondaList | None, asked: Requirements, python: str) -> list[CondaList]:
    """Return what may stand in for a recorded list that cannot be solved. `own` is the project's file.

    A freeze may lose what nobody asked for, which is its platform's. A list that a user wrote loses nothing: conda's
    packages give way only if pip is asked for the same.
    """
    fallbacks = []
    if asked.conda_provenance.is_freeze and asked.provenance is not Provenance.EDITED:
        specs = _recorded_specs(asked.conda_original or "", python)
        first = CondaList("the task's original conda list", asked, specs) if specs or not own else own
        if asked.conda_provenance is Provenance.PRESUMED_FROZEN:  # these versions may be a user's
            frozen = {spec_name(spec): spec for spec in recorded.specs}
            first = first._replace(specs=tuple(frozen.get(spec_name(spec), spec) for spec in first.specs))
        if first.specs:
            fallbacks.append(first._replace(for_pip=_left_for_pip(asked, first.specs)))
        recorded = first
    if _pip_repeats(asked, recorded.specs):
        fallbacks += [own] if own and not fallbacks else []
        fallbacks.append(CondaList(None, asked))
    return fallbacks


def _pip_repeats(asked: Requirements, specs: tuple[str, ...]) -> bool:
    """Return whether the task's pip list asks for each of these packages too, and for no other version."""
    before, block, after = split_at_conda_block(asked.recorded or "")
    # Pip may leave out what is in conda's block. After a freeze, `specs` are only those that the user named.
    lines = (before + ("" if asked.conda_provenance.is_freeze else block) + after).splitlines()
    needed = (spec for spec in specs if spec_name(spec) not in (*_RECORDED_BY_RELEASE, "pip"))
    return bool(lines) and all(any(_repeats(line, _versions([spec])) for line in lines) for spec in needed)


def _from_file(job: Job, path: Path, asked: Requirements) -> CondaList:
    from task_agent.envs.requirements.conda_file import load_yaml  # PyYAML is slow to import

    name = os.path.relpath(path, job.root)
    try:
        found = _from_data(load_yaml(read_text(path), name), name, asked)
    except OSError as error:
        raise InvalidSpec(
            f"cannot read {name}: {error.strerror}", "check the path, and that git has the file"
        ) from error
    has_own_list = asked.file or (asked.recorded and job.queue.packages.source == "auto")
    is_open = job.queue.packages.source in ("auto", "project", "repository")
    return found._replace(pip_section=found.pip_section if is_open and not has_own_list else (), folder=path.parent)


def _from_export(asked: Requirements) -> CondaList:
    source = "the task's exported conda environment"
    try:
        found = _from_data(msgspec.json.decode(asked.conda_export or ""), source, asked)
    except msgspec.DecodeError as error:
        raise InvalidSpec(f"{source} is not valid JSON: {error}", "clear conda_env_json in the task") from error
    # The recorded list says where a package from git came from, which the export does not.
    return found._replace(
        for_pip=_left_for_pip(asked, found.specs), pip_section=() if asked.recorded else found.pip_section
    )


def _from_data(data: Any, source: str, asked: Requirements) -> CondaList:
    from task_agent.envs.requirements.conda_file import to_environment

    try:
        file = to_environment(data)
    except ValueError as error:
        raise InvalidSpec(f"{source} is not a conda environment: {error}") from error
    items = [item for item in file.dependencies if item]
    return CondaList(
        source,
        asked,
        specs=tuple(item.strip() for item in items if isinstance(item, str)),
        channels=tuple(channel for channel in file.channels if channel != "nodefaults"),
        variables=file.variables,
        pip_section=tuple(line for item in items if isinstance(item, dict) for line in item.get("pip") or []),
    )


def _recorded_specs(text: str, python: str) -> tuple[str, ...]:
    """Translate a recorded conda list, which is in pip's syntax, into specs.

    Lines that only pip can install are left out, as they are in the task's pip list too.
    """
    markers = {"python_version": ".".join(python.split(".")[:2]), "python_full_version": python}
    specs = []
    for line in filter(None, (line.partition("#")[0].strip() for line in text.splitlines())):
        if "://" in line or line.startswith(("-", ".", "/")):
            continue
        requirement = _parse_pip_line(line)
        if requirement:
            if requirement.url or (requirement.marker and not requirement.marker.evaluate(markers)):
                continue
            line = requirement.name + re.sub(r"\+[\w.]+", "", str(requirement.specifier))
        name, version = spec_name(line), re.sub(r"(?<=[=<>])\s+", "", spec_version(line))
        if name in _RECORDED_BY_RELEASE and version.startswith("=="):
            line = name + version[1:]
        elif version.startswith("=="):
            line = name + version
        specs.append(f"py{line}" if name == "torch" else line)
    return tuple(specs)


def _left_for_pip(asked: Requirements, specs: tuple[str, ...]) -> Requirements:
    """Return the requirements without the pip lines that only repeat `specs`.

    A line with another version was edited, or means another package, and stays.
    """
    versions = _versions(specs)

    def rest(text: str) -> str:
        # Never empty, which would mean that the task has no list.
        return "\n".join("#" if _repeats(line, versions) else line for line in text.split("\n"))

    original = asked.original and rest(asked.original)
    if asked.recorded and asked.provenance is Provenance.EDITED:
        # Its pins stay, so that the edit is resolved against them.
        before, block, after = split_at_conda_block(asked.recorded)
        return replace(asked, recorded=before + rest(block) + after, original=original)
    return replace(asked, recorded=asked.recorded and rest(asked.recorded), original=original)


def _versions(specs: Iterable[str]) -> dict[str, str]:
    """Return the version of each spec, by the name that pip knows its package by."""
    versions = {canonical(spec_name(spec)): spec_version(spec).lstrip("=").partition("=")[0] for spec in specs}
    if "pytorch" in versions:
        versions["torch"] = versions["pytorch"]
    return versions


def _repeats(line: str, versions: dict[str, str]) -> bool:
    """Return whether a pip line names one of the packages in `versions`, with that version or none."""
    pin = re.fullmatch(r"\s*(\w[\w.-]*)\s*(?:==\s*([^\s+;#]+)[^\s;#]*)?\s*(?:#.*)?", line)
    version = versions.get(canonical(pin[1])) if pin else None
    return pin is not None and version is not None and pin[2] in (None, version)


def _parse_pip_line(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except InvalidRequirement:  # conda's own syntax, or a version such as 2025b
        return None
