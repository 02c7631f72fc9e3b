"""The entry point. A command's module is imported only when it is used, and only this module prints errors."""

import gc
import os
import sys
from importlib import import_module

import click

from task_agent import __version__
from task_agent.model.errors import TaskAgentError

COMMANDS = {
    "run": "cli.submit:run",
    "submit": "cli.submit:submit",
    "ls": "cli.tasks:ls",
    "show": "cli.tasks:show",
    "logs": "cli.tasks:logs",
    "wait": "cli.tasks:wait",
    "abort": "cli.tasks:abort",
    "retry": "cli.tasks:retry",
    "rm": "cli.tasks:rm",
    "status": "cli.control:status",
    "daemon": "cli.daemon:daemon",
    "reload": "cli.control:reload",
    "drain": "cli.control:drain",
    "resume": "cli.control:resume",
    "config": "cli.config:config",
    "cache": "cli.cache:cache",
    "top": "cli.top:top",
    "doctor": "cli.control:doctor",
    "init": "clearml.commands.init:init",
    "list": "clearml.commands.workers:list_workers",
    "execute": "clearml.commands.execute:execute",
    "build": "cli.build:build",
}
# Arguments that begin with one of these may use clearml-agent's syntax. Other commands do not pay for importing that.
_COMPAT_PREFIXES = ("--c", "-d", "--d", "@")
_COMPAT_COMMANDS = ("daemon", "execute", "build", "list", "config", "init")


class LazyGroup(click.Group):
    """The commands in COMMANDS, each imported when it is first asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, name = COMMANDS[cmd_name].partition(":")
        # Imports make many objects and no garbage. Scanning them, now and at exit, would take a tenth of `ls`'s time.
        gc.disable()
        command: click.Command = getattr(import_module(f"task_agent.{module}"), name)
        gc.freeze()
        gc.enable()
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="task-agent %(version)s")
def cli() -> None:
    """Run machine-learning tasks from queues on your own GPU machines.

    \b
    In a folder with train.py and requirements.txt:
      task-agent run train.py --lr 0.1

    \b
    For shell completion, add this to ~/.bashrc (docs/commands.md has zsh and fish):
      eval "$(_TASK_AGENT_COMPLETE=bash_source task-agent)"
    """


def main() -> None:
    arguments = sys.argv[1:]
    try:
        if arguments and (arguments[0].startswith(_COMPAT_PREFIXES) or arguments[0] in _COMPAT_COMMANDS):
            from task_agent.clearml.commands.parsing import normalise

            arguments = normalise(arguments)
        cli.main(arguments, prog_name="task-agent")
    except TaskAgentError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        sys.exit(f"error: {where}{error.strerror or error}")
