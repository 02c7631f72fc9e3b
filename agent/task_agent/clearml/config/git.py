"""Translating clearml.conf's git keys into the `git` section of a queue."""

from task_agent.clearml.config.conf import Conf
from task_agent.config.tree import Tree
from task_agent.model.git_settings import REPOSITORY_HOST


def git_keys(conf: Conf) -> Tree:
    extra = conf.value("agent.git.extra_credentials", [])
    if not isinstance(extra, list) or not all(isinstance(entry, dict) for entry in extra):
        hint = 'write [{user: "…", pass: "…", host: "…"}]'
        raise conf.invalid("agent.git.extra_credentials", "expected a list of logins", hint)
    logins = [
        (entry.get("host"), entry.get("user") or entry.get("username"), entry.get("pass") or entry.get("password"))
        for entry in extra
    ]
    logins.append((conf.text("agent.git_host"), conf.text("agent.git_user"), conf.text("agent.git_pass")))
    hosts = [_host(conf, *(str(part or "") for part in login)) for login in logins]
    if hosts[-1].keys() == {"host"}:  # no login and no protocol is configured
        hosts.pop()
    return {"git": {"hosts": hosts}} if hosts else {}


def _host(conf: Conf, host: str, user: str, password: str) -> Tree:
    """Return one entry of `git.hosts`. Without a host, it is for whichever server holds the task's repository."""
    if host and "://" not in host and conf.text("agent.translate_ssl_replacement_scheme") == "http":
        host = f"http://{host}"
    entry: Tree = {"host": host or REPOSITORY_HOST}
    if password:
        entry.update(user=user, password=password)
        if conf.switch("agent.git_use_ms_entra_token"):
            entry["scheme"] = "bearer"
        elif conf.switch("agent.git_use_azure_pat"):
            entry["scheme"] = "basic-header"
    if conf.switch("agent.force_git_ssh_protocol"):
        entry["protocol"] = "ssh"
    elif not conf.switch("agent.translate_ssh", True):
        entry["protocol"] = "as-written"
    if ssh_user := conf.text("agent.force_git_ssh_user"):
        entry["ssh_user"] = ssh_user
    ssh_port = conf.text("agent.force_git_ssh_port", "0")
    if ssh_port != "0":
        entry["ssh_port"] = ssh_port
    return entry
