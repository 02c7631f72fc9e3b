"""From what a task wants, and what its queue adds, to plans that can be carried out anywhere."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs

from task_agent.code.remote import Remote
from task_agent.code.repository import check_out
from task_agent.code.routes import for_repository
from task_agent.envs.choosing import choose
from task_agent.envs.context import Job
from task_agent.envs.portable.orders import IN_BUNDLE, Method, Plan, bare, canonical, name_of
from task_agent.envs.portable.pytorch import driver_cuda
from task_agent.envs.requirements import PROJECT_FILES, Wanted, parse
from task_agent.model.git_settings import GitSettings
from task_agent.model.secrets import secrets_in
from task_agent.model.task import Repository

_GIT = re.compile(r"(?<!\S)git\+(\w+://[^/\s]*/[^@#\s]*)(?:@([^#\s]+))?(?:#(\S*))?")


class Planned(NamedTuple):
    source: str  # empty if the task has no list
    python: str  # a specifier
    plans: list[Plan]  # the second, if any, is to fall back to
    remarks: list[str]

    @property
    def empty(self) -> bool:
        plan = self.plans[0]
        return not (plan.lines or plan.local or plan.late or plan.optional)

    @property
    def moves(self) -> bool:
        """Whether resolving it again could give other versions of what it names."""
        plan = self.plans[0]
        return any(
            not re.search(r"^[^;]*(==[^*;,]+($|[;\s])|://)", line) for line in plan.lines + plan.late + plan.optional
        )


def plan(job: Job, wanted: Wanted | None = None) -> Planned:
    lists = [wanted] if wanted else choose(job)
    first = lists[0] if lists else Wanted("")
    plans = [_plan(job, wanted) for wanted in lists or [first]]
    urls = [line for one in plans for line in one.options + one.lines + one.late + one.optional if "://" in line]
    if secrets := set(secrets_in(urls)):
        job.setup.secret(*secrets)
    return Planned(first.source, first.python, plans, first.remarks)


def method(job: Job, gpus: bool, here: bool = True) -> Method:
    settings = job.queue.packages
    return Method(
        settings.installer,
        settings.index_strategy,
        list(settings.uv_arguments),
        list(settings.pip_arguments),
        {canonical(name): variables for name, variables in settings.build_variables.items()},
        settings.torch_index,
        gpus,
        settings.cuda_version or (driver_cuda() if here and gpus else ""),
        settings.allow_cpu_torch,
    )


def _plan(job: Job, wanted: Wanted) -> Plan:
    settings = job.queue.packages
    if settings.source == "none":
        return Plan([], [], [], [], [], [], [], [], False)

    def read(lines: tuple[str, ...], origin: str) -> Wanted:
        return parse("\n".join(lines), origin, job.root, job.setup.environment)

    added = read((*settings.add, *job.spec.requirements.extra), "packages.add")
    named = set(map(name_of, wanted.lines)) - {""}
    lines = wanted.lines + [line for line in added.lines if name_of(line) not in named]
    constraints = wanted.constraints + added.constraints
    for name, replacement in settings.replace.items():
        if canonical(name) in map(name_of, lines):
            lines = [line for line in lines if name_of(line) != canonical(name)] + read(
                (replacement,), "packages.replace"
            ).lines
            constraints = [line for line in constraints if name_of(line) != canonical(name)]
    dropped = sorted(map(canonical, settings.drop))
    late = {*map(canonical, settings.build_last)}
    optional = {*map(canonical, settings.optional), *wanted.optional} - late
    lines = sorted({line for line in lines if name_of(line) not in dropped})
    return Plan(
        lines=[line for line in lines if _known_as(line) not in late | optional],
        options=list(dict.fromkeys(queue_options(job) + added.options + wanted.options)),
        constraints=sorted(set(map(bare, constraints))),
        hints=sorted(set(wanted.hints)),
        optional=[line for line in lines if _known_as(line) in optional],
        late=[line for line in lines if _known_as(line) in late],
        local=list(dict.fromkeys(wanted.local + added.local)),
        dropped=dropped,
        complete=wanted.complete,
    )


def queue_options(job: Job) -> list[str]:
    settings = job.queue.packages
    options = [f"--index-url {settings.index_url}"] * bool(settings.index_url)
    options += [f"--extra-index-url {url}" for url in settings.extra_index_urls]
    return options + [f"--find-links {os.path.expanduser(link)}" for link in settings.find_links]


def _known_as(line: str) -> str:
    """A git URL with no name goes by its repository's."""
    match = _GIT.match(line)
    return canonical(match[1].rpartition("/")[2].removesuffix(".git")) if match else name_of(line)


def local_digests(job: Job, plan: Plan) -> list[tuple[str, str]]:
    """Of the files in the task's code that decide what the base holds."""

    def files() -> Iterator[Path]:
        for line in plan.local:
            path = job.root / re.split(r"[\[;]", line.removeprefix("-e "))[0].strip()
            yield from [path, *(path / name for name in PROJECT_FILES), *sorted(path.glob("requirements*.txt"))]
        for option in plan.options:
            if option.startswith("--find-links ."):
                folder = job.root / option.removeprefix("--find-links ")
                yield from sorted(path for pattern in ("*.whl", "*.tar.gz", "*.zip") for path in folder.glob(pattern))

    digests = []
    for path in filter(Path.is_file, files()):
        with path.open("rb") as file:
            digests.append((os.path.relpath(path, job.root), hashlib.file_digest(file, "sha256").hexdigest()))
    return digests


def with_commits(job: Job, plan: Plan, present: list[str]) -> Plan:
    """Git requirements at what their branch or tag means now. Those that are `present` at that commit are left out."""

    def pin(match: re.Match[str]) -> str:
        remote = Remote(match[1], _git_settings(job), job.setup)
        commit = remote.resolve(match[2] or "").id
        has_login = re.match(r"https?://[^/]*@", match[1])
        url = remote.route.url if "://" in remote.route.url and not has_login else match[1]
        return f"git+{url}@{commit}" + f"#{match[3]}" * bool(match[3])

    def pinned(lines: list[str]) -> list[str]:
        lines = [_GIT.sub(pin, line) for line in lines]
        return [line for line in lines if not (_GIT.search(line) and line in present)]

    return plan._replace(lines=pinned(plan.lines), late=pinned(plan.late), optional=pinned(plan.optional))


def checked_out(job: Job, plans: list[Plan], bundle: Path) -> tuple[list[Plan], dict[str, str]]:
    """Git requirements as folders in `bundle`, and where each came from. No key or token has to go along."""
    origins: dict[str, str] = {}

    def place(match: re.Match[str]) -> str:
        folder = f"git/{len(origins)}"
        (bundle / "git").mkdir(exist_ok=True)
        commit = check_out(Repository(match[1], commit=match[2] or ""), bundle / folder, _git_settings(job), job.setup)
        subdirectory = parse_qs(match[3] or "").get("subdirectory", [""])[0].strip("/")
        folder += f"/{subdirectory}" * bool(subdirectory)
        origins[folder] = f"git+{match[1]}@{commit}" + f"#subdirectory={subdirectory}" * bool(subdirectory)
        return f"{IN_BUNDLE}/{folder}"

    def placed(lines: list[str]) -> list[str]:
        return [_GIT.sub(place, line) for line in lines]

    moved = [
        one._replace(lines=placed(one.lines), late=placed(one.late), optional=placed(one.optional)) for one in plans
    ]
    return moved, origins


def _git_settings(job: Job) -> GitSettings:
    code = job.spec.code
    return for_repository(job.queue.git, code.url) if isinstance(code, Repository) else job.queue.git
