"""The `init` command: ask for a server and its keys, try them, and write a clearml.conf."""

import os
import re
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from task_agent.clearml.commands.flags import config_flags
from task_agent.clearml.commands.parsing import CompatCommand
from task_agent.clearml.config.conf import config_files
from task_agent.clearml.config.server import Server
from task_agent.config.hocon import format_hocon, parse_hocon
from task_agent.config.tree import Tree, get, put
from task_agent.model.errors import InvalidConfig, TaskAgentError
from task_agent.model.units import parse_duration
from task_agent.node.disk.files import write_atomically

# Key, name, and how a usual installation tells it from the others: by port, or by the first part of the host name.
_SERVERS = (
    ("web_server", "Web server", ":8080", "//app."),
    ("api_server", "API server", ":8008", "//api."),
    ("files_server", "File server", ":8081", "//files."),
)


@click.command(cls=CompatCommand)
@config_flags
def init(config_file: str | None) -> None:
    """Write a clearml.conf for a ClearML server."""
    files = config_files(config_file, os.environ) or [Path.home() / "clearml.conf"]
    if existing := [file for file in files if file.exists() and file.stat().st_size]:
        click.echo(f"{existing[-1]} exists and is left as it is. `task-agent config` shows what it says.")
        return
    config: Tree = {"api": _ask_server()}
    uri = _ask("Where to upload models: `server`, a URL such as s3://bucket, or nothing for no upload")
    if uri:
        put(config, "sdk.development.default_output_uri", config["api"]["files_server"] if uri == "server" else uri)
    user = _ask("Git user name for HTTPS, or nothing to use SSH keys")
    if user:
        put(config, "agent.git_user", user)
        put(config, "agent.git_pass", _ask_secret("Git token"))
        put(config, "agent.git_host", click.prompt("Git server that this login is for", default="github.com").strip())
    indexes = list(iter(lambda: _ask("URL of a further package index, or nothing"), ""))  # until an empty answer
    if indexes:
        put(config, "agent.package_manager.extra_index_url", indexes)
    keep = click.prompt("How long to keep the files that tasks write, as in 30d", "forever", value_proc=_duration)
    if keep != "forever":
        put(config, "task_agent.keep_outputs", keep)

    try:
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        write_atomically(files[-1], format_hocon(config).encode(), mode=0o600)
    except OSError as error:
        raise InvalidConfig(f"{files[-1]}: {error.strerror}", "choose another place with --config-file") from error
    click.echo(f"Wrote {files[-1]}. Serve a queue with: task-agent daemon --queue default")


def _ask_server() -> Tree:
    from task_agent.clearml.source.api import ClearmlApi

    api = _pasted()
    while True:
        if not (get(api, "credentials.access_key") and get(api, "credentials.secret_key")):
            access_key = click.prompt("Access key").strip()
            api["credentials"] = {"access_key": access_key, "secret_key": _ask_secret("Secret key")}
        for key, name, port, prefix in _SERVERS:
            web = get(api, "web_server", "http://localhost:8080")
            usual = web.replace(":8080", port).replace("//app.", prefix)
            api[key] = click.prompt(f"{name} URL", default=get(api, key, usual), value_proc=_url)
        try:
            ClearmlApi(Server.of({"api": api})).call("queues.get_all", only_fields=["id"], page=0, page_size=1)
        except TaskAgentError as error:
            click.echo(f"That did not work: {error.message}", err=True)
            bundle = _ask("File of its CA certificate, or nothing") if "verify_certificate" in error.hint else None
            if bundle:
                api["verify_certificate"] = str(Path(bundle).expanduser().absolute())
            elif not click.confirm("Keep these keys for the next try?", default="credentials" not in error.message):
                del api["credentials"]
        else:
            click.echo("The server accepts the keys.")
            return api


def _pasted() -> Tree:
    """Return the `api` section that the user pastes, or an empty one."""
    click.echo("In the ClearML web UI, open Settings > Workspace and press 'Create new credentials'.")
    click.echo("Paste the api { } block here (it is not shown), or press Enter to type the keys:")
    text = ""
    with _without_echo():
        for line in iter(sys.stdin.readline, ""):
            text = (text + line).lstrip()
            if text.count("{") <= text.count("}"):
                break
    try:
        pasted = parse_hocon(text, "the pasted text")
    except InvalidConfig as error:
        click.echo(error.message, err=True)
        return {}
    api = pasted.get("api", pasted)
    return api if isinstance(api, dict) else {}


def _ask(question: str) -> str:
    return str(click.prompt(question, default="", show_default=False)).strip()


def _ask_secret(question: str) -> str:
    """Read a secret from standard input without echo. click's `hide_input` would ignore a pipe."""
    with _without_echo():
        answer = str(click.prompt(f"{question} (not shown)")).strip()
    click.echo()
    return answer


@contextmanager
def _without_echo() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    before, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[3] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _url(text: str) -> str:
    if not re.fullmatch(r"\w+://\S+", text.strip()):
        raise click.BadParameter("give a whole URL, such as https://api.example.org or http://10.0.0.5:8008")
    return text.strip().rstrip("/")


def _duration(text: str) -> str:
    text = text.strip().lower()
    if text != "forever":
        try:
            if text[-1:].isdigit():  # 30 would be read as seconds
                raise ValueError(text)
            parse_duration(text)
        except ValueError:
            raise click.BadParameter("give a number with its unit, such as 12h or 30d, or forever") from None
    return text
