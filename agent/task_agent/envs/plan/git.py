"""Requirements that name a git repository. Git runs on this machine, with the queue's logins."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs

from task_agent.backend import Job
from task_agent.code.remote import Remote
from task_agent.code.repository import checkout_repository
from task_agent.code.routes import for_repository
from task_agent.envs.portable.protocol import IN_BUNDLE, Plan, canonical
from task_agent.envs.requirements.toml_tables import git_url
from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import GitSettings
from task_agent.model.task import Repository

_GIT = re.compile(r"(?<!\S)git\+(\w+://[^/\s]*/[^@#\s]*)(?:@([^#\s]+))?(?:#(\S*))?")


def repository_name(line: str) -> str:
    """What a bare git URL goes by."""
    match = _GIT.match(line)
    return canonical(match[1].rpartition("/")[2].removesuffix(".git")) if match else ""


def urls(plans: list[Plan]) -> list[str]:
    return [match[1] for plan in plans for match in map(_GIT.search, plan.lines + plan.late + plan.optional) if match]


def with_commits(job: Job, plan: Plan, present: list[str]) -> Plan:
    """At what their branch or tag means now. Those that are `present` at that commit are left out."""

    def pin(match: re.Match[str]) -> str:
        revision = Remote(match[1], _settings(job), job.setup).resolve(match[2] or "")
        return f"git+{match[1]}@{revision.tagged or revision.id}" + (f"#{match[3]}" if match[3] else "")

    pinned = _rewritten(plan, pin)
    return pinned._replace(lines=[line for line in pinned.lines if not (_GIT.search(line) and line in present)])


def checked_out(job: Job, plans: list[Plan], bundle: Path) -> tuple[list[Plan], dict[str, str]]:
    """As folders in `bundle`, and where each came from. No key or token has to go along."""
    origins: dict[str, str] = {}

    @cache
    def place(url: str, ref: str, fragment: str) -> str:
        folder = f"git/{len(origins)}"
        (bundle / "git").mkdir(exist_ok=True)
        commit = checkout_repository(Repository(url, commit=ref), bundle / folder, _settings(job), job.setup)
        if subdirectory := parse_qs(fragment).get("subdirectory", [""])[0].strip("/"):
            folder += f"/{subdirectory}"
        origins[folder] = git_url(url, commit, subdirectory)
        return f"{IN_BUNDLE}/{folder}"

    placed: list[Plan] = []
    try:
        placed.extend(_rewritten(plan, lambda match: place(*match.groups(""))) for plan in plans)
    except PrepareFailed:
        if not placed:  # a list that is only kept in reserve must not fail the task
            raise
    return placed, origins


def _rewritten(plan: Plan, change: Callable[[re.Match[str]], str]) -> Plan:
    lines, late, optional = (
        [_GIT.sub(change, line) for line in part] for part in (plan.lines, plan.late, plan.optional)
    )
    return plan._replace(lines=lines, late=late, optional=optional)


def _settings(job: Job) -> GitSettings:
    code = job.spec.code
    return for_repository(job.queue.git, code.url) if isinstance(code, Repository) else job.queue.git
