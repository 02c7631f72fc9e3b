"""The failures of a build that call for a reaction of their own."""

from task_agent.model.errors import PrepareFailed


class IndexUnreachable(PrepareFailed):
    """An index or a channel cannot be reached, or refuses the login. An earlier base for the same key is then used."""


class DamagedDownloads(PrepareFailed):
    """The installer blames a file in its download cache. The build is then tried once more with an empty cache."""


class NoPython(PrepareFailed):
    """There is no interpreter at all. That is no error for a task that needs none."""
