"""Moved to `cli.clearml`."""

from task_agent.cli.clearml.workers import list_workers as list_workers
