"""Moved to `cli.clearml`."""

from task_agent.cli.clearml.importing import import_config as import_config
