"""clearml-agent's flags, for the commands that share them."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import click

from task_agent.clearml.commands.parsing import MultiWordOption
from task_agent.model.errors import InvalidConfig, InvalidSpec
from task_agent.node.process_title import set_title

F = TypeVar("F", bound=Callable[..., Any])
words = partial(click.option, cls=MultiWordOption)
switch = partial(click.option, is_flag=True)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine several option decorators into one."""
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def _debug(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        logging.basicConfig(level=logging.DEBUG)


def _refuse(context: click.Context, option: click.Parameter, given: bool) -> None:
    if given:
        raise InvalidConfig(f"{option.opts[0]} is not supported", "remove it; tasks then use the agent's credentials")


def _hide(context: click.Context, option: click.Parameter, secret: str | None) -> str | None:
    """Remove a secret from this process's command line, which every user of the machine can read."""
    if secret:
        set_title(" ".join(sys.argv).replace(secret, "*"))
    return secret


def chosen_engine(docker: Sequence[str] | None, podman: Sequence[str] | None) -> str | None:
    """Return the container engine that the values of --docker and --podman select, if any."""
    if docker is not None and podman is not None:
        raise InvalidSpec("--docker and --podman are both given", "keep one")
    return "docker" if docker is not None else "podman" if podman is not None else None


config_flags = _together(
    click.option("--config-file", metavar="FILE", help="The clearml.conf to use, in place of ~/clearml.conf."),
    switch("--debug", expose_value=False, callback=_debug, help="Show this command's calls to the server."),
)
_LEVELS = click.Choice(["DEBUG", "INFO", "WARN", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False)
queue_flags = _together(
    config_flags,
    click.option("--gpus", metavar="LIST", help="The GPUs of each task: 0,1 or 0-3, 0:1 for MIG, or all (default)."),
    switch("--cpu-only", help="Give tasks no GPU."),
    words("--docker", open_ended=True, metavar="[IMAGE [ARGS...]]", help="Run tasks in Docker; the default image."),
    words("--podman", open_ended=True, metavar="[IMAGE [ARGS...]]", help="The same with podman."),
    click.option("--git-user", metavar="NAME", help="The login for git over HTTPS."),
    click.option("--git-pass", metavar="TOKEN", callback=_hide, help="Its token. CLEARML_AGENT_GIT_PASS is safer."),
    click.option("--log-level", type=_LEVELS, metavar="LEVEL", help="The log level of the SDK in tasks."),
    click.option("-O", "optimize", count=True, help="Run tasks as python -O does."),
    switch("--standalone-mode", help="Install nothing: the packages are there already."),
)
daemon_flags = _together(
    words("--queue", metavar="NAME...", help="The ClearML queues to serve; earlier ones come first."),
    switch("--order-fairness", help="Let the queues take turns."),
    switch("--create-queue", help="Create queues that the server lacks."),
    words("--services-mode", metavar="[N]", help="Run many tasks at once, at most N, by default without GPUs."),
    switch("--dynamic-gpus", help="Share out --gpus among tasks, as --queue NAME=2 or NAME=1-4 says."),
    words("--uptime", metavar="SPAN...", help='Take tasks only at these times, as in "17-20 SUN,TUE".'),
    words("--downtime", metavar="SPAN...", help="Take no tasks at these times."),
    words("--child-report-tags", metavar="TAG...", help="Tags for the workers in the web UI."),
    queue_flags,
    switch("--use-owner-token", hidden=True, expose_value=False, callback=_refuse),
    # These only tune clearml-agent's internals, so they are accepted and ignored.
    click.option("--polling-interval", type=float, hidden=True, expose_value=False),
    switch("--force-current-version", hidden=True, expose_value=False),
    switch("--check-bootstrap", hidden=True, expose_value=False),
)
