"""Combine a task's requirements with its queue's `packages` settings, into plans for the portable program."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.envs.machine import cuda_version
from task_agent.envs.plan.git import repository_name
from task_agent.envs.portable.lines import canonical, name_of, path_of, without_login, without_options
from task_agent.envs.portable.protocol import InstallOptions, Plan
from task_agent.envs.requirements.paths import PROJECT_FILES
from task_agent.envs.requirements.pip_format import RequirementList, parse
from task_agent.envs.requirements.selection import FIXED_SOURCES, remarks_on_misnamed_files, select_lists
from task_agent.model.secrets import secrets_in

# Git references are resolved for every task. Any other URL, such as that of main.zip, may hold something new.
_FIXED = re.compile(r"^[^;]*(==[^*;,]+($|[;\s])|git\+\w+://|\.whl\b|sha256[=:])")


class PlanSet(NamedTuple):
    """A task's plan and its fallback, with what the log should say about them."""

    source: str | None  # where the list is from; None if the task has none
    python: str | None  # the range of versions that the project allows
    plans: list[Plan]  # the second, if any, is the fallback
    remarks: list[str]
    substitutions: list[str]

    def log_changes(self, setup: Setup) -> None:
        """Log the remarks, and record the substitutions."""
        for remark in self.remarks:
            setup.say(remark)
        for substitution in self.substitutions:
            setup.substituted(substitution)

    @property
    def description(self) -> str:
        return f"packages from {self.source}" if self.source else "no requirements"

    @property
    def empty(self) -> bool:
        """Whether there is nothing to install."""
        plan = self.plans[0]
        return not (plan.requirements or plan.local)

    @property
    def can_change(self) -> bool:
        """Whether resolving the plans again could give other versions of what they name."""
        lines = (line for plan in self.plans for line in plan.requirements)
        own_dependencies = any(plan.local and not plan.complete for plan in self.plans)
        return own_dependencies or not all(map(_FIXED.search, lines))

    def max_age_s(self, job: Job) -> float | None:
        """Return the age at which its base is built again, or None for never."""
        return job.queue.packages.refresh_s if self.can_change else None


def make_plans(job: Job, wanted: RequirementList | None = None) -> PlanSet:
    """Return the plans for the list that counts for this task, or for `wanted` if that is given."""
    lists = [wanted] if wanted else select_lists(job)
    first = lists[0] if lists else RequirementList(source=None)
    if not lists and job.queue.packages.source != "none":
        first.remarks = remarks_on_misnamed_files(job)
    plans = [_apply_queue_settings(job, one) for one in lists or [first]]
    urls = [line for plan in plans for line in plan.options + plan.requirements if "://" in line]
    secrets = set(secrets_in(urls))
    if secrets:
        job.setup.secret(*secrets)
    substitutions = first.substitutions + _changed_by_queue(job, first)
    return PlanSet(first.source, first.python, plans, first.remarks, substitutions)


def _changed_by_queue(job: Job, wanted: RequirementList) -> list[str]:
    """Return a substitution for each thing that the task asks for and its queue overrules."""
    asked, settings = job.spec.requirements, job.queue.packages
    changes = []
    if settings.source in ("none", *FIXED_SOURCES) and (asked.packages or asked.file not in (None, settings.source)):
        changes.append(f"--package and --requirements are not used, as packages.source is {settings.source}")
    for key, names in (("replace", settings.replace), ("drop", settings.drop)):
        for name in map(canonical, names):
            lines = (without_login(without_options(line)) for line in wanted.lines if name_of(line) == name)
            changes += [f"{line} is not installed as asked, since packages.{key} names it" for line in lines]
    return changes


def install_options(
    job: Job, on_own_packages: bool, gpus: bool, pip_defaults: dict[str, str], elsewhere: bool = False
) -> InstallOptions:
    """Return how to install for this queue. If that happens `elsewhere`, this machine's driver does not count."""
    settings = job.queue.packages
    return InstallOptions(
        installer=settings.installer,
        index_strategy=settings.index_strategy,
        uv_arguments=list(settings.uv_arguments),
        pip_arguments=list(settings.pip_arguments),
        build_variables={canonical(name): variables for name, variables in settings.build_variables.items()},
        torch_index=settings.torch_index,
        on_own_packages=on_own_packages,
        gpu=gpus,
        cuda_version=cuda_version(job) if gpus and not elsewhere else settings.cuda_version or None,
        allow_cpu_torch=settings.allow_cpu_torch,
        pip_defaults=pip_defaults,
    )


def _apply_queue_settings(job: Job, wanted: RequirementList) -> Plan:
    """Return the plan for a list, with the packages that the queue adds, replaces and drops."""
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
    queues_options = queue_index_lines(job)
    options = list(dict.fromkeys(queues_options + added.options + wanted.options))
    return Plan(
        lines=[line for line in lines if _package_name(line) not in late | optional],
        options=options,
        own_options=[without_login(option) for option in options if option not in queues_options],
        constraints=sorted(set(constraints)),
        overrides=[line for line in wanted.overrides if name_of(line) not in replaced]
        + [without_options(line) for name, line in replaced.items() if name == name_of(line)],
        hints=sorted({line for line in wanted.hints if name_of(line) not in replaced}),
        optional=[line for line in lines if _package_name(line) in optional],
        late=[
            line if name_of(line) else f"{_package_name(line)} @ {line}"
            for line in lines
            if _package_name(line) in late
        ],
        local=list(dict.fromkeys(wanted.local + added.local)),
        dropped=dropped,
        replaced=replaced,
        complete=wanted.complete and not (new or added.local),  # its pins would override what those need
        fall_back_always=wanted.fall_back_always,
    )


def queue_index_lines(job: Job) -> list[str]:
    """Return the queue's indexes as option lines."""
    settings = job.queue.packages
    options = [f"--index-url {settings.index_url}"] if settings.index_url else []
    options += [f"--extra-index-url {url}" for url in settings.extra_index_urls]
    return options + [f"--find-links {os.path.expanduser(link)}" for link in settings.find_links]


def _package_name(line: str) -> str:
    return name_of(line) or repository_name(line)


def local_digests(job: Job, plans: list[Plan]) -> list[tuple[str, str]]:
    """Return the path and digest of each file in the task's code that decides what the base holds."""

    def files(plan: Plan) -> Iterator[Path]:
        for line in plan.local:
            path = job.root / path_of(line)
            yield from [path, *(path / name for name in PROJECT_FILES), *sorted(path.glob("requirements*.txt"))]
        for option in plan.options:
            if option.startswith("--find-links ."):
                folder = job.root / option.removeprefix("--find-links ")
                yield from sorted(path for pattern in ("*.whl", "*.tar.gz", "*.zip") for path in folder.glob(pattern))

    paths = (path for plan in plans for path in files(plan) if path.is_file())
    return [(os.path.relpath(path, job.root), _digest(path, job.root)) for path in paths]


def _digest(path: Path, root: Path) -> str:
    if path.suffix == ".whl" and not path.resolve().is_relative_to(root.resolve()):
        # It may be gigabytes. Unlike a file in a checkout, it keeps its times from one task to the next.
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
