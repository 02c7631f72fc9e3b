"""Running git against a server, over whichever route works."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from task_agent.backend.setup import Setup, ToolResult
from task_agent.code.credentials import login_environment
from task_agent.code.git import user_git_environment
from task_agent.code.routes import Address, Route, checked_url, rewrite_url, routes, without_login
from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import GitHost, GitSettings
from task_agent.model.secrets import secrets_in

_RETRY_AFTER_S = (1, 4)
_TRANSIENT = re.compile(r"returned error: (429|5\d\d)|Connection reset|Empty reply|early EOF|RPC failed|too slow")
_REFUSED = re.compile(
    r"Could not read from remote|unable to (access|connect|look up|find remote helper)|Authentication failed"
    r"|could not read (Username|Password)|repository '.*' not found|not our ref|unadvertised object|remote error"
)
_HINTS = {
    "HOST IDENTIFICATION HAS CHANGED": "if the server's key really was replaced, delete the offending line named above",
    "not our ref|unadvertised object": "push the commit",
    "Authentication failed|could not read (Username|Password)|Permission denied|returned error: 40[13]": (
        "give the queue a login for this server in git.hosts, or give the agent's user an SSH key that it accepts"
    ),
}
_STALL_LIMIT = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "600"}


class FetchRefused(PrepareFailed):
    """The server cannot be reached or does not have what was asked for. Nothing on this machine is damaged."""


class Revision(NamedTuple):
    """What a commit id, a tag or a branch resolved to."""

    id: str  # of a commit, perhaps abbreviated, or of an annotated tag
    ref: str | None = None  # the full name that it was found under
    tagged: str | None = None  # the commit that an annotated tag points to

    @property
    def branch(self) -> str | None:
        return self.ref.removeprefix("refs/heads/") if self.ref and self.ref.startswith("refs/heads/") else None


class Remote:
    """A repository on a server, with the routes and logins that a queue's settings give it."""

    def __init__(self, url: str, settings: GitSettings, setup: Setup) -> None:
        setup.secret(*secrets_in(url))
        url = checked_url(url)
        source = checked_url(rewrite_url(url, settings))
        self.url = without_login(url)  # as the task wrote it
        self.source = without_login(source)  # after `git.rewrite`
        self._routes = routes(source, settings)
        self._logins = _logins(source, self._routes, settings)
        self._settings = settings
        self._setup = setup

    @property
    def route(self) -> Route:
        """The route that worked last, or else the first to try."""
        return self._routes[0]

    def cache_key(self, name: str) -> str:
        """Return the cache key for `name`. It includes the logins, so that a task gets only what it may fetch."""
        return hashlib.sha256(os.fsencode("\0".join([name, *self._logins]))).hexdigest()[:16]

    def resolve(self, name: str = "", kind: Literal["commit", "tag", "branch"] = "commit") -> Revision:
        """Return the revision that a name means now. No name means the default branch. A commit id needs no network."""
        name = name.strip()
        if not name.isprintable():
            raise FetchRefused(f"{name!r} is not the name of a {kind}")
        is_id = kind != "tag" and re.fullmatch("[0-9a-fA-F]{4,64}", name)
        if is_id and len(name) >= (7 if kind == "commit" else 40):
            return Revision(name.lower())
        if name in ("", "HEAD", "origin/HEAD"):
            return self._default_branch()
        branches = [f"refs/heads/{name}", f"refs/heads/{re.sub('^(refs/)?(remotes/)?origin/', '', name)}"]
        wanted = [*branches, f"refs/tags/{name}"] if kind == "branch" else [f"refs/tags/{name}", *branches]
        if name.startswith("refs/"):
            wanted.insert(0, name)
        # Without these options a server also lists every pull request.
        only = [] if name.startswith("refs/") else ["--heads", "--tags"]
        found = {ref: value for value, ref in self._list_refs(only, [*wanted, *(f"{ref}^{{}}" for ref in wanted)])}
        for ref in wanted:
            if ref in found:
                return Revision(found[ref], ref, found.get(f"{ref}^{{}}"))
        if is_id:
            return Revision(name.lower())
        raise FetchRefused(f"{self.url} has no {kind} {name!r}", "push it, or correct the name")

    def run(self, arguments: Callable[[str], list[str]], folder: Path = Path("/"), stdin: bytes = b"") -> ToolResult:
        """Run git with `arguments(url)` for each route until one works, and keep to that route from then on.

        Raises PrepareFailed, which lists all that was tried, if none does.
        """
        failures: list[tuple[Route, str]] = []
        for route in list(self._routes):
            result = self._git_with_retries(arguments(route.url), route, folder, stdin)
            if not result.code:
                if failures:
                    self._setup.say(f"{self.route.url} did not work {self.route.how}; using {route.url} {route.how}")
                self._routes = [route]
                return result
            failures.append((route, result.output))
        raise self._fetch_error(failures)

    def _git_with_retries(self, args: list[str], route: Route, folder: Path, stdin: bytes) -> ToolResult:
        for wait_s in _RETRY_AFTER_S:
            result = self._git(args, route.login, folder, stdin)
            if not result.code or not _TRANSIENT.search(result.output):
                return result
            self._setup.say(f"{route.url} failed for now; trying again in {wait_s} s")
            self._setup.check(wait_s)
        return self._git(args, route.login, folder, stdin)

    def _git(self, args: list[str], login: GitHost | None, folder: Path, stdin: bytes) -> ToolResult:
        hosts = (login, *self._settings.hosts) if login else self._settings.hosts
        env = user_git_environment(_STALL_LIMIT | self._setup.environment | login_environment(hosts, self._setup))
        env.pop("GIT_LFS_SKIP_SMUDGE", None)  # git.lfs decides
        argv = ["git", "-c", f"core.hooksPath={os.devnull}", *args]
        return self._setup.run(argv, cwd=folder, env=env, stdin=stdin, capture=True, quiet=True, check=False)

    def _default_branch(self) -> Revision:
        values = [value for value, ref in self._list_refs(["--symref"], ["HEAD"]) if ref == "HEAD"]
        if not values or values[-1].startswith("ref: "):
            raise FetchRefused(f"{self.url} has no default branch", "name a branch, a tag or a commit, or push one")
        return Revision(values[-1], values[0].removeprefix("ref: ") if len(values) > 1 else None)

    def _list_refs(self, options: list[str], patterns: list[str]) -> list[list[str]]:
        listing = self.run(lambda url: ["ls-remote", *options, "--", url, *patterns]).stdout
        return [os.fsdecode(line).split("\t", 1) for line in listing.splitlines()]

    def _fetch_error(self, failures: list[tuple[Route, str]]) -> PrepareFailed:
        lines = [f"cannot fetch {self.url}"]
        for route, output in failures:
            lines.append(f"tried {route.url} {route.how}".rstrip() + ":")
            lines += [f"    {line}" for line in output.splitlines()[-20:] if line.strip()]
        message = "\n".join(lines)
        hint = next((hint for sign, hint in _HINTS.items() if re.search(sign, message)), "")
        refused = all(_REFUSED.search(output) for _, output in failures)
        return (FetchRefused if refused else PrepareFailed)(message, hint)


def _logins(url: str, candidates: list[Route], settings: GitSettings) -> list[str]:
    """Return the logins and SSH keys that the task or its queue has for `url`."""
    address = Address.parse(url)
    keys = [entry.ssh_key_file for entry in settings.hosts if address and Address.of(entry).covers(address)]
    return [*(f"{route.login.user}:{route.login.password}" for route in candidates if route.login), *filter(None, keys)]
