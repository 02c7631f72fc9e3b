"""Choosing the URLs and logins with which to try to reach a repository. Nothing here does I/O."""

import posixpath
import re
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from task_agent.model.errors import PrepareFailed
from task_agent.model.git_settings import REPOSITORY_HOST, GitHost, GitSettings
from task_agent.model.secrets import MASK, secrets_in

_HOST = r"(?P<host>\*|\w[\w.-]*|\[[0-9a-fA-F:]+\])"
_URL = re.compile(
    rf"(?:git\+)?(?P<scheme>https?|ssh|git)://(?:(?P<user>[^/:]*)(?::(?P<password>[^/]*))?@)?{_HOST}"
    r"(?::(?P<port>\d+))?(?:(?:/|:(?!.*@))(?P<path>.*))?",  # ssh://git@host:team/x.git is a common mistake
    re.IGNORECASE,
)
_SCP = re.compile(rf"(?:(?P<user>\w[^/:]*)@)?{_HOST}:(?!:|//)(?P<path>.*)")
# A folder on this machine, or the URL of a remote helper such as s3:// or codecommit::.
_OTHER = re.compile(r"/|(?!https?://|ssh://|git://|ext:|fd:)[a-z][a-z0-9+.-]*(://|::)", re.IGNORECASE)


class Address(NamedTuple):
    """The parts of a git URL. Those that it lacks are empty."""

    scheme: str = ""  # "scp" stands for user@host:path
    host: str = ""
    port: str = ""
    path: str = ""
    user: str = ""
    password: str = ""

    @classmethod
    def parse(cls, url: str) -> "Address | None":
        """Return None for a local path, the URL of a remote helper, or anything else that names no server."""
        match = _URL.fullmatch(url) or _SCP.fullmatch(url)
        if not match:
            return None
        address = cls(**{"scheme": "scp", **match.groupdict("")})
        return address._replace(scheme=address.scheme.lower())

    @classmethod
    def of(cls, entry: GitHost) -> "Address":
        """Return the address that an entry of `git.hosts` covers. Its scheme is empty unless the entry names one."""
        address = cls.parse(entry.host if "://" in entry.host else f"git://{entry.host}")
        assert address
        return address._replace(scheme=address.scheme.removeprefix("git"), path=address.path.strip("/"))

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def origin(self) -> str:
        port = f":{self.port}" if self.port else ""
        return f"{self.scheme or 'https'}://{self.host}{port}"

    def covers(self, other: "Address") -> bool:
        """Return whether a login for this address may be used for `other`."""
        if other.is_web:
            port = other.port or ("443" if other.scheme == "https" else "80")
            if self.scheme not in ("", other.scheme) or self.port not in ("", port):
                return False
        folder, path = (f"/{address.path.strip('/').removesuffix('.git')}/" for address in (self, other))
        # A server would resolve "..", and so hand the login to a path that it is not for.
        below = not self.path or (path.startswith(folder) and "/../" not in unquote(path))
        return below and self.host.lower() == other.host.lower()

    def __str__(self) -> str:
        """Return the URL without its password."""
        user = self.user and f"{self.user}@"
        if self.scheme == "scp":
            return f"{user}{self.host}:{self.path}"
        return f"{self.origin.replace('://', f'://{user}')}/{self.path}"


class Route(NamedTuple):
    """One way to reach a repository: a URL, and the login to use with it."""

    url: str  # holds no secret
    how: str = ""  # which credentials and which rule, for the log
    login: GitHost | None = None  # its host is the URL's origin


def checked_url(url: str) -> str:
    """Return the URL without surrounding spaces. Raise PrepareFailed if git must not be given it."""
    url = url.strip()
    if not url.isprintable() or not (Address.parse(url) or _OTHER.match(url)):
        hint = "write https://HOST/PATH, USER@HOST:PATH, ssh://USER@HOST:PORT/PATH or an absolute path"
        shown = re.sub("://.*@", f"://{MASK}@", url)
        raise PrepareFailed(f"{shown!r} is not the URL of a git repository", hint)
    return url


def is_local(url: str) -> bool:
    return url.lower().startswith(("/", "file:"))


def without_login(url: str) -> str:
    address = Address.parse(url)
    return str(address._replace(user="")) if address and (address.password or _login_in_url(address)) else url


def rewrite_url(url: str, settings: GitSettings) -> str:
    """Apply the longest matching rule of `git.rewrite`."""
    prefix = max((prefix for prefix in settings.rewrite if url.startswith(prefix)), key=len, default=None)
    return url if prefix is None else settings.rewrite[prefix] + url.removeprefix(prefix)


def submodule_url(parent: str, url: str) -> str:
    """Return a submodule's absolute URL. The one in `.gitmodules` may be relative to its parent's."""
    if not url.startswith(("./", "../")):
        return url
    address = Address.parse(parent)
    if not address:
        scheme, separator, path = parent.rpartition("://")
        return scheme + separator + posixpath.normpath(f"{path}/{url}")
    return str(address._replace(path=posixpath.normpath(f"{address.path}/{url}")))


def for_repository(settings: GitSettings, url: str) -> GitSettings:
    """Return the settings for a task whose repository is at `url`.

    Its server takes the place of the host "*", and a login in the URL becomes an entry for that server.
    """
    address = Address.parse(rewrite_url(url, settings))
    if not address:
        return settings
    login = _login_in_url(address)
    hosts = [login] if login else []
    for entry in settings.hosts:
        covered = Address.of(entry)
        if covered.host == REPOSITORY_HOST:
            covered = covered._replace(host=address.host)
            if address.is_web:
                covered = covered._replace(port=covered.port or address.port)
            # The scheme stays the entry's own: a task's http:// URL must not get the login sent unencrypted.
            origin = covered.origin if covered.scheme else covered.origin.removeprefix("https://")
            entry = replace(entry, host=f"{origin}/{covered.path}")
        hosts.append(entry)
    return replace(settings, hosts=tuple(hosts))


def routes(url: str, settings: GitSettings) -> list[Route]:
    """Return the routes to try, in order. docs/code.md has the rules as a table."""
    address = Address.parse(url)
    if not address:
        return [Route(url)]
    entries = [entry for entry in settings.hosts if Address.of(entry).covers(address)]
    entry = entries[0] if entries else GitHost(REPOSITORY_HOST)
    web, ssh = _web_route(address, entries), _ssh_routes(address, entry)
    if address.is_web:
        written = [web]
    elif address.scheme == "git":
        written = [Route(str(address))]
    else:
        written = ssh
    if entry.protocol != "auto":
        chosen = {"https": [web], "ssh": ssh, "as-written": written}[entry.protocol]
        return [route._replace(how=f"{route.how}, as git.hosts says protocol = {entry.protocol}") for route in chosen]
    if address.is_web:
        return [web] if web.login else [web, *ssh]
    return [web, *written] if web.login else [*written, web]


def _login_in_url(address: Address) -> GitHost | None:
    """Return the login in an HTTP URL: a password, or a token in the place of the user."""
    if address.is_web and (address.password or any(secrets_in(str(address)))):
        try:
            return GitHost(address.origin, unquote(address.user), unquote(address.password))
        except ValueError as error:
            raise PrepareFailed(f"the login in the URL for {address.host} is not valid: {error}") from error
    return None


def _web_route(address: Address, entries: list[GitHost]) -> Route:
    logins = [entry for entry in entries if entry.password]
    if not address.is_web:
        covered = Address.of((logins or entries)[0]) if entries else Address()
        address = Address(covered.scheme or "https", address.host, covered.port, address.path.lstrip("/"))
    allowed = [entry for entry in logins if address.scheme == "https" or Address.of(entry).scheme == "http"]
    url = str(address._replace(user=""))
    own = _login_in_url(address)
    if own and (own.password or not allowed):
        return Route(url, "with the login in its URL", own)
    if allowed:
        user = allowed[0].user or unquote(address.user)
        how = f"with the login for {allowed[0].host.rstrip('/')}{user and f' as {user}'}"
        return Route(url, how, replace(allowed[0], host=address.origin, user=user))
    if logins:
        why = f"the one for {logins[0].host} goes over plain HTTP only if its host begins with http://"
        return Route(str(address), f"with no login ({why})")
    return Route(str(address), "with no login from git.hosts")


def _ssh_routes(address: Address, entry: GitHost) -> list[Route]:
    if address.scheme not in ("ssh", "scp"):
        address = Address("ssh", address.host, path=address.path, user="git")
    if entry.ssh_port:
        address = address._replace(scheme="ssh", port=str(entry.ssh_port), path=address.path.lstrip("/"))
    user = entry.ssh_user or address.user
    keys = f"the key {entry.ssh_key_file}" if entry.ssh_key_file else "the keys of ssh-agent and ~/.ssh"
    # ClearML's SDK drops the user from a URL, and it nearly always was "git".
    return [Route(str(address._replace(user=name)), f"with {keys}") for name in ([user] if user else ["", "git"])]
