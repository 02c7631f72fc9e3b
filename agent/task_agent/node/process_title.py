"""The name under which `ps` shows a process."""

import os


def set_title(title: str) -> None:
    """Set what `ps` shows in place of this process's command line."""
    from setproctitle import setproctitle

    os.environ["SPT_NOENV"] = "1"  # or the title would overwrite /proc/PID/environ
    setproctitle(title)
    del os.environ["SPT_NOENV"]
