"""The `git` section of a queue."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from task_agent.model.base import Section

REPOSITORY_HOST = "*"  # in `GitHost.host`: whichever server holds the task's own repository
_HOST = re.compile(r"(https?://)?(\*|\w[\w.-]*|\[[0-9a-f:]+\])(:\d{1,5})?(/[^\s\"\\]*)?", re.IGNORECASE)


class GitHost(Section, frozen=True):
    """How to reach one server. The first entry that matches a URL applies."""

    # "git.example.org", with a port or a path if need be. A login goes over plain HTTP only if this begins "http://".
    host: str
    user: str = ""
    password: str = ""
    # "basic" answers the server's challenge. The others send `password` with every request, as Azure DevOps wants.
    scheme: Literal["basic", "basic-header", "bearer"] = "basic"
    # "auto" tries HTTPS first where there is a password, else the URL as it is written; then the other protocol.
    protocol: Literal["auto", "https", "ssh", "as-written"] = "auto"
    ssh_user: str = ""
    ssh_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    ssh_key_file: str = ""

    def __post_init__(self) -> None:
        if not _HOST.fullmatch(self.host):
            raise ValueError('host must look like "git.example.org", "git.example.org:8443/team" or "http://git.lan"')
        if not re.fullmatch(r"(\w[\w.@+-]*)?", self.ssh_user):
            raise ValueError(f"ssh_user {self.ssh_user!r} is not a user name")
        if not (self.user + self.password.strip() + self.ssh_key_file).isprintable():
            raise ValueError("user, password and ssh_key_file must each be one line of text")


class GitSettings(Section, frozen=True):
    """How a queue's tasks get their code from git. docs/code.md describes each key."""

    hosts: tuple[GitHost, ...] = ()
    rewrite: dict[str, str] = {}  # URL prefix -> its replacement
    submodules: bool = True
    lfs: bool = True
    skip_binary_changes: bool = False  # run a task whose patch names a changed binary file but lacks its contents
