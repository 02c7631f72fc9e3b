"""The wrapper's Python scripts, for commands that run where the agent is not installed. They need Python 3.6."""

import json
from pathlib import Path

from task_agent.backend.launch import View
from task_agent.backend.wrapper.log_copier import make_spare

# Read now, so that an upgrade under a running worker cannot pair old code with a new script.
_LOG_COPIER = Path(__file__).with_name("wrapper").joinpath("log_copier.py").read_bytes()
_VIEWS = Path(__file__).with_name("wrapper").joinpath("views.py").read_bytes()


def install_log_copier(folder: Path) -> None:
    """Write `log_copier.py` and `spare` to a folder.

    `python -I -S log_copier.py spare` copies stdin to stdout, and loses nothing while the disk is full. The file
    `spare` reserves room for the last output. SIGWINCH tells the copier that the task has ended.

    Args:
        folder: An existing folder on the file system of the task's log.
    """
    (folder / "log_copier.py").write_bytes(_LOG_COPIER)
    make_spare(str(folder / "spare"))


def install_view(view: View, folder: Path, python: str) -> list[str]:
    """Write the script that enters a private view to a folder.

    Args:
        view: The view.
        folder: An existing folder that the command can read.
        python: The interpreter that is to run the script. It needs ctypes.

    Returns:
        The words to put before a command line, so that it runs in the view if the system allows one.
    """
    script = folder / "views.py"
    script.write_bytes(_VIEWS)
    return [python, "-IBS", str(script), json.dumps(view)]
