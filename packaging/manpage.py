"""Prints task-agent(1). Commands and options come from the program's own help."""

import inspect

import click

from task_agent import __version__
from task_agent.cli.main import cli

HEAD = rf""".TH TASK-AGENT 1 "" "task-agent {__version__}" "User Commands"
.SH NAME
task-agent \- run machine-learning tasks from queues on GPU machines
.SH SYNOPSIS
.B task\-agent
.I COMMAND
.RI [ OPTIONS ]
.SH DESCRIPTION
task-agent takes tasks from queues, rebuilds their code and environment, runs each on GPUs that it has leased, and
reports log and result. Members of the group
.B task\-agent
may use the service, and so may run code as its user.
.SH COMMANDS"""

TAIL = r""".SH ENVIRONMENT
.TP
.BR TASK_AGENT_CONFIG_DIR ", " TASK_AGENT_STATE_DIR
Use these folders instead of the service's.
.SH FILES
.TP
.IR /etc/task\-agent/agent.conf ", " /etc/task\-agent/queues.d/*.conf
Settings for the machine, and one file for each queue.
.TP
.I /etc/task\-agent/environment
Variables for the service and its tasks.
.TP
.I /var/lib/task\-agent
Tasks, their logs and outputs, and caches.
.SH SEE ALSO
.I /usr/share/doc/task\-agent/docs/"""


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-")
    return "\n".join(rf"\&{line}" for line in escaped.splitlines())


def describe(group: click.Group, parent: click.Context) -> None:
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        if command is None or command.hidden:
            continue
        context = click.Context(command, parent, name)
        print(".SS", roff(" ".join([context.command_path, *command.collect_usage_pieces(context)])))
        for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
            verbatim = paragraph.startswith("\b")
            print(".PP\n.nf" if verbatim else ".PP", roff(paragraph.removeprefix("\b\n")), ".fi", sep="\n")
        for parameter in command.params:
            if record := parameter.get_help_record(context):
                print(".TP", rf"\fB{roff(record[0])}\fR", roff(record[1]), sep="\n")
        if isinstance(command, click.Group):
            describe(command, context)


if __name__ == "__main__":
    print(HEAD)
    describe(cli, click.Context(cli, info_name="task-agent"))
    print(TAIL)
