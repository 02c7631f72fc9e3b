"""Moved to `cli.clearml`."""

from task_agent.cli.clearml.init import init as init
