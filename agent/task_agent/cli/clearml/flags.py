"""clearml-agent's flags, for the commands that share them, and the queues that they stand for."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar

import click

from task_agent.cli.clearml.parsing import Words
from task_agent.host.paths import Paths
from task_agent.model.errors import InvalidConfig

if TYPE_CHECKING:
    from task_agent.config.clearml.command_line import CommandLine
    from task_agent.model.settings import QueueSettings

F = TypeVar("F", bound=Callable[..., Any])
words = partial(click.option, cls=Words)
switch = partial(click.option, is_flag=True)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def _debug(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        logging.basicConfig(level=logging.DEBUG)


def _refuse(context: click.Context, option: click.Parameter, given: bool) -> None:
    if given:
        raise InvalidConfig(f"{option.opts[0]} is not supported", "remove it; tasks then use the agent's credentials")


def _hide(context: click.Context, option: click.Parameter, secret: str | None) -> str | None:
    """Every user of the machine can read a command line."""
    if secret:
        from setproctitle import setproctitle

        os.environ["SPT_NOENV"] = "1"  # or the title would overwrite /proc/PID/environ
        setproctitle(" ".join(sys.argv).replace(secret, "*"))
        del os.environ["SPT_NOENV"]
    return secret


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
    # These tune only clearml-agent's own workings.
    click.option("--polling-interval", type=float, hidden=True, expose_value=False),
    switch("--force-current-version", hidden=True, expose_value=False),
    switch("--check-bootstrap", hidden=True, expose_value=False),
)


def read_command_line(flags: Mapping[str, Any], paths: Paths) -> "CommandLine":
    from task_agent.config.clearml.command_line import CommandLine, Flags

    return CommandLine(Flags(**flags), os.environ, partial(_machine_gpus, paths))


def make_queues(line: "CommandLine", own: Mapping[str, Mapping[str, Any]], paths: Paths) -> tuple["QueueSettings", ...]:
    """`own` has, by name, each queue's keys. They lie over what the command line says about all of them."""
    from msgspec.structs import replace

    from task_agent.config.hocon import merge
    from task_agent.config.loading import load_agent_file
    from task_agent.config.queues import make_queue

    shared, (_, defaults) = line.shared_keys(), load_agent_file(paths.config)
    origin = f"{line.conf.origin}, with the command line"
    queues = (make_queue({**merge(shared, keys), "name": name}, origin, defaults) for name, keys in own.items())
    # The service runs as another user, to whom this one's home, PATH and ssh agent would be of no use.
    return tuple(replace(queue, inherited=None if paths.packaged else line.inherited()) for queue in queues)


def one_queue(name: str, flags: Mapping[str, Any], paths: Paths | None = None, **clearml: Any) -> "QueueSettings":
    """For a command with `queue_flags` that works on one task. `clearml` holds further keys of that section."""
    from task_agent.config.hocon import merge

    paths = paths or Paths.find()
    line = read_command_line(flags, paths)
    keys = merge(line.own_keys(cpu_worker=f"cpu:{name}")["default"], {"retries": 0, "on_interrupt": "fail"})
    return make_queues(line, {name: {**keys, "clearml": {"uptime": [], "downtime": [], **clearml}}}, paths)[0]


def _machine_gpus(paths: Paths) -> list[str]:
    from task_agent.config.loading import load_agent_file
    from task_agent.dispatcher.gpu_watch import survey

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it is still set only if --gpus all overrules it
    machine = survey(load_agent_file(paths.config)[0].gpus)
    if machine.expects_gpus:
        raise InvalidConfig(f"the GPUs cannot be listed: {machine.no_gpus}", "or give --gpus 0,1 or --cpu-only")
    return [gpu.id for gpu in machine.offered]
