"""The `packages` section of a queue."""

from task_agent.model.units import Section


class PackageSettings(Section, frozen=True):
    pass
