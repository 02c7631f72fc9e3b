"""Translating a merged clearml.conf into the keys of a queue file."""

import logging
import os
from datetime import timedelta
from functools import cache, reduce

from task_agent.clearml.config.conf import SWITCHES, Conf, read_conf
from task_agent.clearml.config.containers import ENGINES, container_keys
from task_agent.clearml.config.git import git_keys
from task_agent.clearml.config.known_keys import unknown_key_warnings
from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.config.packages import manager, package_keys
from task_agent.clearml.config.server import Server
from task_agent.config.tree import Tree, leaves, merge, put

# Each of these changes what a task does, so it cannot be ignored.
_REFUSED = {
    "CLEARML_AGENT_EXEC_USER": "run the agent as that user",
    "CLEARML_AGENT_FORCE_TASK_INIT": "call Task.init in the script, or create the task with clearml-task",
    "CLEARML_AGENT_FORCE_EXEC_SCRIPT": "edit the task's entry point",
    "CLEARML_AGENT_ABORT_CALLBACK_CMD": "use the queue's hooks.after, or a SIGTERM handler in the script",
    "CLEARML_AGENT_SERVICES_DOCKER_RESTART": "use the queue's retries and on_interrupt",
    "CLEARML_CONDA_ENV_PACKAGE": "unpack the archive, and name its folder in the queue's conda.base",
}
_MOVED_FOLDERS = {"agent.venvs_dir": "TASK_AGENT_STATE_DIR", "agent.venvs_cache.path": "TASK_AGENT_CACHE_DIR"}


def queue_defaults(options: ClearmlOptions, backend: str | None = None) -> Tree:
    """Return the keys that a queue gets from its clearml.conf. `backend` is the one that its own file names, if any."""
    if options.config:  # it comes from a command line, and has been translated
        Server.of(options.config)  # validates it
        return {}
    return translate(read_conf(options.config_file, os.environ, file_wins=bool(options.config_file)), backend)


def translate(conf: Conf, backend: str | None) -> Tree:
    """Return the queue keys that `conf` stands for. Raises InvalidConfig for a setting that is not supported."""
    warn_of_unknown_keys(conf)
    for name, instead in _REFUSED.items():
        if SWITCHES.get(conf.text(name, "0").lower()) is not False:
            raise conf.invalid(name, "this is not supported", f"unset it, and {instead}")
    for key, variable in _MOVED_FOLDERS.items():  # people move these when the home folder is too small
        if "/.clearml/" not in conf.text(key, "~/.clearml/") and not conf.text(variable):
            _warn_once(f"warning: {conf.origin}: {key} has no effect; {variable} moves those files")
    if conf.text("agent.git_pass") and not conf.text("agent.git_host"):
        _warn_once(
            f"warning: {conf.origin}: agent.git_host is not set, so the git login goes to any HTTPS server "
            "that a task names as its repository's; set it to your git server"
        )
    own = conf.section("task_agent")
    backend = backend or own.get("backend") or ("conda" if manager(conf) == "conda" else None)
    keys: Tree = {"clearml": {**_source_keys(conf), "config": sdk_config(conf)}, "environment": conf.exported()}
    if backend in ENGINES:
        keys[backend] = container_keys(conf, backend, [entry["path"] for entry in _files(conf).values()])
    packages = package_keys(conf, backend or "venv", in_image=backend in (*ENGINES, "kubernetes"))
    return reduce(merge, (keys, git_keys(conf), packages, own, {"backend": backend} if backend else {}))


def warn_of_unknown_keys(conf: Conf) -> None:
    for warning in unknown_key_warnings(conf.tree):
        _warn_once(f"warning: {conf.origin}: {warning}")


@cache
def _warn_once(text: str) -> None:
    logging.getLogger(__name__).warning(text)


def sdk_config(conf: Conf) -> Tree:
    """Return the sections that the source and the SDK need.

    Tasks can read the result, so the `agent` section, which holds the git login, is left out.
    """
    config = {name: conf.section(name) for name in ("api", "sdk", "logging") if conf.section(name)}
    for key, value in leaves(config):
        if isinstance(value, timedelta):
            raise conf.invalid(key, "without quotes, the value is read as a duration", "put it in double quotes")
    key = "api.verify_certificate"
    if conf.value(key) is not None:
        verify: bool | str = SWITCHES.get(conf.text(key).lower(), conf.path(key))
        if isinstance(verify, str) and not os.path.exists(verify):
            raise conf.invalid(key, f"there is no file {verify}", "name a bundle of CA certificates, or write true")
        put(config, key, verify)
    if files := _files(conf):
        config["files"] = {name: {**entry, "path": conf.absolute(entry["path"])} for name, entry in files.items()}
    Server.of(config)  # validates it
    return config


def _files(conf: Conf) -> Tree:
    files = conf.section("files") if conf.switch("agent.apply_files", True) else {}
    for name, entry in files.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
            raise conf.invalid(f"files.{name}", "it has no path", f'write {name} {{ path: "…", contents: "…" }}')
    return files


def _source_keys(conf: Conf) -> Tree:
    """Return the keys of the queue's `clearml` section that differ from their defaults."""
    extra_path = conf.text("CLEARML_AGENT_EXTRA_PYTHON_PATH").split(":")
    keys: Tree = {
        "worker_name": conf.text("agent.worker_name"),
        "worker_id": conf.text("agent.worker_id"),
        "worker_tags": conf.words("CLEARML_WORKER_TAGS"),
        "uptime": conf.items("agent.uptime"),
        "downtime": conf.items("agent.downtime"),
        "ping_interval": conf.value("agent.task_ping_interval_sec"),
        "abort_callback_limit": conf.value("agent.abort_callback_max_timeout"),
        "disk_path": conf.path("agent.resource_monitoring.disk_use_path"),
        "task_environment": conf.switch("agent.enable_task_env"),
        "root_python_path": conf.switch("agent.force_git_root_python_path"),
        "extra_python_path": [conf.expand(path) for path in extra_path if path],
        "code_folder": conf.path("CLEARML_AGENT_FORCE_CODE_DIR"),
    }
    keys = {name: value for name, value in keys.items() if value}
    return keys if conf.switch("agent.suppress_carriage_return", True) else {**keys, "collapse_progress": False}
