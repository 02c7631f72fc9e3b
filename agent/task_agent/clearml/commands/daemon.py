"""What clearml-agent's flags add to the `daemon` command."""

import os
from collections.abc import Mapping
from typing import Any

from task_agent.cli.output import say
from task_agent.dispatcher.profile_marks import live_marks
from task_agent.model.errors import InvalidSpec
from task_agent.node.paths import Paths


def handle_profile_flags(flags: Mapping[str, Any], paths: Paths, detached: bool, stop: list[str] | None) -> bool:
    """Start, stop or show the profile that the flags describe.

    Args:
        flags: The values of `daemon_flags`, and of --foreground and --status.
        paths: The daemon's folders.
        detached: The value of --detached.
        stop: The worker ids after --stop, or None without that flag.

    Returns:
        False if they describe none. Then the command is for the daemon itself, and nothing has been done.
    """
    flags = dict(flags)
    show_logs, show_status = flags.pop("foreground"), flags.pop("status")
    if flags["queue"] == []:
        raise InvalidSpec("--queue names no queue", "write --queue NAME")
    if not (stop or show_status or any(value or value == [] for value in flags.values())):
        return False
    from task_agent.clearml.commands import profiles  # not before, since this process may become the daemon

    if stop is not None:
        profiles.stop_profiles(flags, paths, stop)
    elif show_status:
        profiles.print_schedule(flags, paths)
    else:
        profiles.start_profile(flags, paths, detached, show_logs)
    return True


def warn_if_server_is_not_served(paths: Paths) -> None:
    """Say that a plain `daemon` does not serve the server's default queue, as clearml-agent's would."""
    from task_agent.clearml.config.conf import config_files
    from task_agent.config.loading import queue_files

    has_server = config_files(None, os.environ) or "CLEARML_API_HOST" in os.environ
    if has_server and not queue_files(paths.config) and not live_marks(paths):  # stored profiles return with the daemon
        say("this command serves only the local queue; to serve the ClearML server's, add --queue default")
