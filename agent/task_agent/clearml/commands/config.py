"""What clearml.conf adds to the `config` and `config check` commands."""

import os

from task_agent.clearml.config.conf import read_conf
from task_agent.clearml.config.translate import warn_of_unknown_keys
from task_agent.config.queues import make_queue
from task_agent.config.tree import Tree, masked


def describe_conf(file: str | None) -> tuple[str, Tree]:
    """Return a title, and the merged clearml.conf with its secrets masked. That is empty if there is none."""
    conf = read_conf(file, os.environ)
    warn_of_unknown_keys(conf)
    tree = masked(conf.tree) if conf.files or conf.value("api.api_server") else {}
    return f"{conf.origin}, as `daemon --queue` and `execute` see it", tree


def check_conf(file: str) -> None:
    """Raise InvalidConfig if a queue could not use this clearml.conf."""
    make_queue({"name": "check", "source": "clearml", "clearml": {"config_file": file}}, file)
