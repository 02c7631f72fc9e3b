"""Moved to `cli.clearml`."""

from task_agent.cli.clearml.flags import config_flags as config_flags
from task_agent.cli.clearml.flags import daemon_flags as daemon_flags
from task_agent.cli.clearml.flags import make_queues as make_queues
from task_agent.cli.clearml.flags import one_queue as one_queue
from task_agent.cli.clearml.flags import queue_flags as queue_flags
from task_agent.cli.clearml.flags import read_command_line as read_command_line
from task_agent.cli.clearml.flags import switch as switch
from task_agent.cli.clearml.flags import words as words
