"""Resolve the requirements that name a git repository. Git runs on this machine, with the queue's logins."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs

from task_agent.backend import Job
from task_agent.code.remote import Remote
from task_agent.code.repository import checkout_repository
from task_agent.code.routes import for_repository
from task_agent.envs.portable.lines import canonical
from task_agent.envs.portable.protocol import BUNDLE_URL, Plan
from task_agent.envs.requirements.toml_tables import git_url
from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import GitSettings
from task_agent.model.task import Repository

_GIT = re.compile(r"(?<!\S)git\+(\w+://[^/\s]*/[^@#\s]*)(?:@([^#\s]+))?(?:#(\S*))?")


def repository_name(line: str) -> str:
    """Return the package name that a bare git URL suggests. It is empty for any other line."""
    match = _GIT.match(line)
    return canonical(match[1].rpartition("/")[2].removesuffix(".git")) if match else ""


def urls(plans: list[Plan]) -> list[str]:
    """Return the repositories that the plans name."""
    return [match[1] for plan in plans for match in map(_GIT.search, plan.requirements) if match]


def pin_commits(job: Job, plans: list[Plan], installed: list[str]) -> list[Plan]:
    """Replace each branch or tag in the first plan with its current commit. The fallback is left as it is.

    A git requirement that is already `installed` at that commit is left out.
    """

    def pin(match: re.Match[str]) -> str:
        revision = Remote(match[1], _settings(job), job.setup).resolve(match[2] or "")
        return f"git+{match[1]}@{revision.tagged or revision.id}" + (f"#{match[3]}" if match[3] else "")

    pinned = _replace_urls(plans[0], pin)
    lines = [line for line in pinned.lines if not (_GIT.search(line) and line in installed)]
    return [pinned._replace(lines=lines), *plans[1:]]


def check_out(job: Job, plans: list[Plan], bundle: Path) -> list[Plan]:
    """Check the repositories out into `bundle`, so that no key or token has to go along with it.

    Return the plans with those folders in place of the git URLs, which are kept in `git_origins`.
    """
    origins: dict[str, str] = {}

    @cache
    def check_out_one(url: str, ref: str, fragment: str) -> str:
        folder = f"git/{len(origins)}"
        (bundle / "git").mkdir(exist_ok=True)
        commit = checkout_repository(Repository(url, commit=ref), bundle / folder, _settings(job), job.setup)
        subdirectory = parse_qs(fragment).get("subdirectory", [""])[0].strip("/")
        if subdirectory:
            folder += f"/{subdirectory}"
        file_url = f"{BUNDLE_URL}/{folder}"
        origins[file_url] = git_url(url, commit, subdirectory)
        return file_url

    local_plans: list[Plan] = []
    try:
        for plan in plans:
            local_plans.append(_replace_urls(plan, lambda match: check_out_one(*match.groups(""))))
    except PrepareFailed:
        if not local_plans:  # a list that is only a fallback must not fail the task
            raise
    return [plan._replace(git_origins=origins) for plan in local_plans]


def _replace_urls(plan: Plan, change: Callable[[re.Match[str]], str]) -> Plan:
    lines, late, optional = (
        [_GIT.sub(change, line) for line in part] for part in (plan.lines, plan.late, plan.optional)
    )
    return plan._replace(lines=lines, late=late, optional=optional)


def _settings(job: Job) -> GitSettings:
    code = job.spec.code
    return for_repository(job.queue.git, code.url) if isinstance(code, Repository) else job.queue.git
