"""The environment variables that tasks and their tools inherit from the daemon."""

import os
from collections.abc import Mapping

# Marks every process that is started for an attempt. Its value is the attempt's folder.
MARKER = "TASK_AGENT_ATTEMPT_DIR"
# systemd's variables for the daemon. A task that inherited these would act on the daemon's behalf.
_DAEMON_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "INVOCATION_ID", "JOURNAL_STREAM", MARKER)


def inherited_environment(from_profile: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the variables that a task's local processes start from.

    Args:
        from_profile: The queue's `inherited` variables, if it has any. They replace the daemon's.
    """
    folders = {name: value for name, value in os.environ.items() if name.startswith("TASK_AGENT_")}
    return without_daemon_variables(os.environ if from_profile is None else {**folders, **from_profile})


def without_daemon_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy without the variables that are meant for the daemon alone, or that a source withholds."""
    from task_agent.plugins import source_conventions

    withheld = tuple(prefix for each in source_conventions().values() for prefix in each.withheld_prefixes)
    names = (name for name in environment if name not in _DAEMON_ONLY and not name.startswith(withheld))
    return {name: environment[name] for name in names}
