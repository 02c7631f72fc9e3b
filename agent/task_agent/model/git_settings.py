"""The `git` section of a queue."""

from task_agent.model.units import Section


class GitSettings(Section, frozen=True):
    pass
