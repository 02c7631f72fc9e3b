"""Moved to `cli.clearml`."""

from task_agent.cli.clearml.parsing import CompatCommand as CompatCommand
from task_agent.cli.clearml.parsing import normalise as normalise
