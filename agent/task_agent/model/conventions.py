"""The variables that have a special meaning to a source's tasks, so that backends need not know any source."""

from task_agent.model.base import Value


class Conventions(Value, frozen=True):
    """A source declares these as `CONVENTIONS`, in the module that its entry point names.

    Workers import that module, so it should be quick to import. `withheld_prefixes` and `server_variables` apply to
    all tasks, and the others only to the source's own.
    """

    withheld_prefixes: tuple[str, ...] = ()  # of the daemon's variables that no task, hook or tool inherits
    overridable_prefixes: tuple[str, ...] = ()  # of the task's variables that a container's `-e` may replace
    server_variables: tuple[str, ...] = ()  # hold the URLs of servers that the task itself calls
    image_variable: str | None = None  # is set to the name of the container's image
    container_labels: dict[str, str] = {}  # label -> the variable that holds its value
    skip_install_variable: str | None = None  # if true, nothing is installed in the image
    image_python_variable: str | None = None  # if true or a path, the task runs on that Python of the image
