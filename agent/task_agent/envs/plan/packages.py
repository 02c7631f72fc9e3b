"""From what a task wants, and what its queue adds, to plans that can be carried out anywhere."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.envs.machine import driver_cuda
from task_agent.envs.plan.git import repository_name
from task_agent.envs.portable.dists import without_login
from task_agent.envs.portable.protocol import InstallOptions, Plan, bare, canonical, name_of, path_of
from task_agent.envs.requirements.paths import PROJECT_FILES
from task_agent.envs.requirements.pip_format import RequirementList, parse
from task_agent.envs.requirements.selection import FIXED_SOURCES, choose, misnamed
from task_agent.model.secrets import secrets_in

# Git references are resolved for every task. Any other URL, such as that of main.zip, may hold something new.
_FIXED = re.compile(r"^[^;]*(==[^*;,]+($|[;\s])|git\+\w+://|\.whl\b|sha256[=:])")


class PlanSet(NamedTuple):
    source: str  # empty if the task has no list
    python: str  # a specifier
    plans: list[Plan]  # the second, if any, is to fall back to
    remarks: list[str]
    substitutions: list[str]

    def announce(self, setup: Setup) -> None:
        """Log the remarks, and record the substitutions."""
        for remark in self.remarks:
            setup.say(remark)
        for substitution in self.substitutions:
            setup.substituted(substitution)

    @property
    def words(self) -> str:
        return f"packages from {self.source}" if self.source else "no requirements"

    @property
    def empty(self) -> bool:
        plan = self.plans[0]
        return not (plan.lines or plan.local or plan.late or plan.optional)

    @property
    def moves(self) -> bool:
        """Whether resolving it again could give other versions of what it names."""
        lines = (line for plan in self.plans for line in plan.lines + plan.late + plan.optional)
        own_dependencies = any(plan.local and not plan.complete for plan in self.plans)
        return own_dependencies or not all(map(_FIXED.search, lines))


def plan(job: Job, wanted: RequirementList | None = None) -> PlanSet:
    lists = [wanted] if wanted else choose(job)
    first = lists[0] if lists else RequirementList("")
    if not lists and job.queue.packages.source != "none":
        first.remarks = misnamed(job)
    plans = [_plan(job, wanted) for wanted in lists or [first]]
    urls = [line for one in plans for line in one.options + one.lines + one.late + one.optional if "://" in line]
    if secrets := set(secrets_in(urls)):
        job.setup.secret(*secrets)
    return PlanSet(
        first.source, first.python, plans, first.remarks, first.substitutions + _changed_by_queue(job, first)
    )


def _changed_by_queue(job: Job, wanted: RequirementList) -> list[str]:
    """Return a substitution for each thing that the task asks for and its queue overrules."""
    asked, settings = job.spec.requirements, job.queue.packages
    changes = []
    if settings.source in ("none", *FIXED_SOURCES) and (asked.packages or asked.file not in (None, settings.source)):
        changes.append(f"--package and --requirements are not used, as packages.source is {settings.source}")
    for key, names in (("replace", settings.replace), ("drop", settings.drop)):
        for name in map(canonical, names):
            lines = (without_login(bare(line)) for line in wanted.lines if name_of(line) == name)
            changes += [f"{line} is not installed as asked, since packages.{key} names it" for line in lines]
    return changes


def method(job: Job, gpus: bool, here: bool = True) -> InstallOptions:
    settings = job.queue.packages
    return InstallOptions(
        settings.installer,
        settings.index_strategy,
        list(settings.uv_arguments),
        list(settings.pip_arguments),
        {canonical(name): variables for name, variables in settings.build_variables.items()},
        settings.torch_index,
        gpus,
        settings.cuda_version or (driver_cuda(job.setup) if here and gpus else ""),
        settings.allow_cpu_torch,
        defaults={},
    )


def _plan(job: Job, wanted: RequirementList) -> Plan:
    settings = job.queue.packages
    if settings.source == "none":
        return Plan()

    def read(lines: tuple[str, ...], origin: str) -> RequirementList:
        return parse("\n".join(lines), origin, job.root, job.setup.environment)

    added = read((*settings.add, *job.spec.requirements.extra), "packages.add")
    named = set(map(name_of, wanted.lines)) - {""}
    new = [line for line in added.lines if name_of(line) not in named and line not in wanted.lines]
    replaced = {
        canonical(name): line
        for name, text in settings.replace.items()
        for line in read((text,), "packages.replace").lines
    }
    lines = [replaced.get(name_of(line), line) for line in wanted.lines + new]
    constraints = [line for line in wanted.constraints + added.constraints if name_of(line) not in replaced]
    dropped = sorted(
        {*map(canonical, settings.drop), *(name for name, line in replaced.items() if name != name_of(line))}
    )
    late = {*map(canonical, settings.build_last)}
    optional = {*map(canonical, settings.optional), *wanted.optional} - late
    lines = sorted({line for line in lines if name_of(line) not in dropped})
    return Plan(
        lines=[line for line in lines if _known_as(line) not in late | optional],
        options=list(dict.fromkeys(queue_options(job) + added.options + wanted.options)),
        constraints=sorted(set(constraints)),
        overrides=[line for line in wanted.overrides if name_of(line) not in replaced]
        + [bare(line) for name, line in replaced.items() if name == name_of(line)],
        hints=sorted({line for line in wanted.hints if name_of(line) not in replaced}),
        optional=[line for line in lines if _known_as(line) in optional],
        late=[line if name_of(line) else f"{_known_as(line)} @ {line}" for line in lines if _known_as(line) in late],
        local=list(dict.fromkeys(wanted.local + added.local)),
        dropped=dropped,
        replaced=replaced,
        complete=wanted.complete and not (new or added.local),  # its pins would override what those need
        fall_back_always=wanted.fall_back_always,
    )


def queue_options(job: Job) -> list[str]:
    settings = job.queue.packages
    options = [f"--index-url {settings.index_url}"] if settings.index_url else []
    options += [f"--extra-index-url {url}" for url in settings.extra_index_urls]
    return options + [f"--find-links {os.path.expanduser(link)}" for link in settings.find_links]


def own_indexes(job: Job, plan: Plan) -> list[str]:
    """Return the list's own index options. A frozen list without them would ask the public index for private names."""
    return [without_login(option) for option in plan.options if option not in queue_options(job)]


def _known_as(line: str) -> str:
    return name_of(line) or repository_name(line)


def local_digests(job: Job, plan: Plan) -> list[tuple[str, str]]:
    """Of the files in the task's code that decide what the base holds."""

    def files() -> Iterator[Path]:
        for line in plan.local:
            path = job.root / path_of(line)
            yield from [path, *(path / name for name in PROJECT_FILES), *sorted(path.glob("requirements*.txt"))]
        for option in plan.options:
            if option.startswith("--find-links ."):
                folder = job.root / option.removeprefix("--find-links ")
                yield from sorted(path for pattern in ("*.whl", "*.tar.gz", "*.zip") for path in folder.glob(pattern))

    return [(os.path.relpath(path, job.root), _digest(path, job.root)) for path in files() if path.is_file()]


def _digest(path: Path, root: Path) -> str:
    if path.suffix == ".whl" and not path.resolve().is_relative_to(root.resolve()):
        # It may be gigabytes. Unlike a file in a checkout, it keeps its times from one task to the next.
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
