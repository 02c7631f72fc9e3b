"""The `conda` section of a queue."""

from task_agent.backend import Section


class CondaOptions(Section, frozen=True):
    executable: str = ""  # by default the first of micromamba, mamba and conda that is found
    channels: tuple[str, ...] = ("conda-forge",)
    arguments: tuple[str, ...] = ()  # further flags for `create`
    packages: tuple[str, ...] = ()  # conda packages that every task gets
    base: str = ""  # an environment that the user already has, by path or by name
    image_as_base: bool = False  # a task's container image, if it has one, names its `base`
