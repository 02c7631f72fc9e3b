"""Find uv, and run it or pip."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

# What uv uninstalls are only stand-ins (see `dists`), and no user should think that their environment lost a package.
_HIDDEN_LINES = (b"Using Python", b"Uninstalled ", b" - ")


class InstallTools(NamedTuple):
    """What an installation has to work with on this system."""

    uv: "str | None"
    work: Path  # a private folder
    link_mode: str = "copy"
    spare_pip: "str | None" = None  # for an interpreter that brings none


def find_uv() -> "str | None":
    """Return the path of uv, or None if there is none that runs on this system's C library."""
    path = shutil.which(os.environ.get("TASK_AGENT_UV") or "uv")
    if not path:
        return None
    try:
        subprocess.run([path, "--version"], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return path


def run_tool(argv: "list[str]", environment: "dict[str, str]", quiet: bool) -> "tuple[int, str]":
    """Run an installer, and return its exit code and output. The output also goes to the log, unless `quiet`."""
    output = []
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            output.append(line)
            if not quiet and not line.startswith(_HIDDEN_LINES):
                os.write(2, line)
    return process.returncode, b"".join(output).decode(errors="replace")
