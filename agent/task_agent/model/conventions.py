"""The variables that have a special meaning to a source's tasks, so that backends need not know any source."""

from collections.abc import Mapping

from task_agent.model.base import Value


class Conventions(Value, frozen=True):
    """A source declares these as `CONVENTIONS`, in the module that its entry point names.

    Workers import that module, so it should be quick to import. Except for `withheld_prefixes`, they apply only to
    the source's own tasks.
    """

    withheld_prefixes: tuple[str, ...] = ()  # of the daemon's variables that no task, hook or tool inherits
    overridable_prefixes: tuple[str, ...] = ()  # of the task's variables that a container's `-e` may replace
    server_variables: tuple[str, ...] = ()  # hold the URLs of servers that the task itself calls
    image_variable: str | None = None  # is set to the name of the container's image
    container_labels: dict[str, str] = {}  # label -> the variable that holds its value
    skip_install_variable: str | None = None  # if true, nothing is installed in the image
    image_python_variable: str | None = None  # if true or a path, the task runs on that Python of the image

    def servers(self, variables: Mapping[str, str]) -> list[str]:
        """Return the URLs that a task with these variables must be able to reach."""
        return [variables[name] for name in self.server_variables if variables.get(name)]
