"""The variables that make git, whichever tool starts it, send each login to its own server and to no other."""

import base64
import hashlib
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.code.gitdir import config_section
from task_agent.code.routes import Address, rewrite_url, routes
from task_agent.model.git_settings import REPOSITORY_HOST, GitHost, GitSettings
from task_agent.node.disk.files import write_atomically

_SSH_SCRIPT = Path(__file__).with_name("ssh.sh")


def git_environment(settings: GitSettings, setup: Setup) -> dict[str, str]:
    """Return the variables that apply these logins and URL rewrites. They hold no secret.

    Put them over `setup.environment`, where they replace those from an earlier call.
    """
    setup.secret(*(entry.password.strip() for entry in settings.hosts))
    rules = {**dict(_protocol_rules(settings)), **settings.rewrite}
    rewriting = "".join(config_section("url", new, ("insteadOf", old)) for old, new in rules.items())
    return login_environment(settings.hosts, setup, rewriting)


def login_environment(hosts: Iterable[GitHost], setup: Setup, config: str = "") -> dict[str, str]:
    """Return the variables that apply these logins and the further git `config`, without rewriting any URL."""
    hosts = [entry for entry in hosts if Address.of(entry).host != REPOSITORY_HOST]
    folder = setup.folder.git_logins
    # In git's configuration the last match wins.
    config += "".join(_login_config(entry, folder, setup) for entry in reversed(hosts) if entry.password or entry.user)
    current = setup.environment
    variables = {"GIT_TERMINAL_PROMPT": current.get("GIT_TERMINAL_PROMPT", "0")}

    # Our file is included through one of the numbered GIT_CONFIG_ variables: that of an earlier call, or a new one.
    count = int(current.get("GIT_CONFIG_COUNT") or 0)
    slot = next((n for n in range(count) if current.get(f"GIT_CONFIG_VALUE_{n}", "").startswith(f"{folder}/")), count)
    if config or slot < count:
        variables["GIT_CONFIG_COUNT"] = str(max(count, slot + 1))
        variables[f"GIT_CONFIG_KEY_{slot}"] = "include.path"
        variables[f"GIT_CONFIG_VALUE_{slot}"] = str(_write_private(folder, config))

    if "GIT_SSH_COMMAND" in current or "GIT_SSH" not in current:  # GIT_SSH may be any program, so it gets no options
        ssh_config = _shared_ssh_config(hosts, setup.paths.internal / "git")
        variables["TASK_AGENT_SSH_COMMAND"] = current.get("TASK_AGENT_SSH_COMMAND", current.get("GIT_SSH_COMMAND", ""))
        variables["GIT_SSH_COMMAND"] = shlex.join(["sh", str(_SSH_SCRIPT), str(ssh_config)])
        variables["GIT_SSH_VARIANT"] = current.get("GIT_SSH_VARIANT", "ssh")
    return variables


def _protocol_rules(settings: GitSettings) -> Iterator[tuple[str, str]]:
    """Yield the usual spellings of each server's URLs, each with the URL of its first route if that differs."""
    for entry in settings.hosts:
        covered = Address.of(entry)
        host, path = covered.host, covered.path
        if host == REPOSITORY_HOST:
            continue
        starts = [f"{covered.origin}/", f"git://{host}/", f"git@{host}:", f"ssh://git@{host}/", f"ssh://{host}/"]
        if entry.ssh_port:
            starts.append(f"ssh://git@{host}:{entry.ssh_port}/")
        for start in starts:
            old = start + path
            new = routes(old, settings)[0].url
            # Git takes the longest rule, so a needless one would hide the user's own.
            if new != old and rewrite_url(old, settings) == old:
                yield old, new


def _login_config(entry: GitHost, folder: Path, setup: Setup) -> str:
    """Return the git configuration that sends this login to its server."""
    covered, password = Address.of(entry), entry.password.strip()
    urls = [f"{covered.origin}/{covered.path}{end}" for end in ("", ".git")] if covered.path else [covered.origin]
    if entry.scheme == "basic":
        answer = _write_private(folder, f"username={entry.user or 'git'}\npassword={password}\n")
        helper = f'!f() {{ test "$1" != get || cat {shlex.quote(str(answer))}; }}; f'
        # The empty value drops the user's own helpers, which would store this password.
        section, values = "credential", [("helper", ""), ("helper", helper)]
    else:
        basic = base64.b64encode(f"{entry.user}:{password}".encode()).decode()
        setup.secret(basic)
        header = f"Authorization: Bearer {password}" if entry.scheme == "bearer" else f"Authorization: Basic {basic}"
        # After a redirect git would send the header to the new server.
        section, values = "http", [("extraHeader", ""), ("extraHeader", header), ("followRedirects", "false")]
    return "".join(config_section(section, url, *values) for url in urls)


def _ssh_config(hosts: list[GitHost], folder: Path) -> str:
    """Return ssh's settings. In order of precedence: the queue's, the user's, the machine's, then our defaults."""

    def quoted(path: str | Path) -> str:
        return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    # The file has no way to spell a line break. OpenSSH before 8.4 has no variables, so the path stays where it can.
    known_hosts = "${TASK_AGENT_SSH_FOLDER}/known_hosts" if "\n" in str(folder) else folder / "known_hosts"
    lines = []
    for entry in hosts:
        lines.append(f"Host {Address.of(entry).host.strip('[]')}")
        if entry.ssh_user:
            lines.append(f"User {entry.ssh_user}")
        if entry.ssh_key_file:
            lines += [f"IdentityFile {quoted(os.path.expanduser(entry.ssh_key_file))}", "IdentitiesOnly yes"]
    lines += [
        "Host *",
        "BatchMode yes",
        "Include ~/.ssh/config /etc/ssh/ssh_config",
        "StrictHostKeyChecking accept-new",
        f"UserKnownHostsFile {quoted(known_hosts)} ~/.ssh/known_hosts",
        "ConnectTimeout 20",
        "ServerAliveInterval 60",
    ]
    return "\n".join(lines) + "\n"


def _write_private(folder: Path, text: str) -> Path:
    """Write `text` to a private file in the attempt's `folder`, and return its path."""
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / _digest(text)
    path.touch(0o600)
    path.write_bytes(os.fsencode(text))
    return path


def _shared_ssh_config(hosts: list[GitHost], folder: Path) -> Path:
    """Return the ssh configuration file that all attempts with these settings share. It holds no secret."""
    text = _ssh_config(hosts, folder)
    path = folder / f"ssh-{_digest(text)}"
    with suppress(FileNotFoundError):
        if path.read_bytes() == os.fsencode(text):
            return path
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in folder.glob("*.conf"):  # stored format 1 kept passwords here, beyond the removal of their tasks
        old.unlink(missing_ok=True)
    write_atomically(path, os.fsencode(text), durable=False)
    return path


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
