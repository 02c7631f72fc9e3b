"""Moved to `cli.clearml`."""

from task_agent.cli.clearml.execute import execute as execute
