"""Finding uv, and running it or pip with their output passed on."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

# What uv removes are stand-ins, and nobody should think that their own environment lost a package.
_UNSAID = (b"Using Python", b"Uninstalled ", b" - ")


class InstallTools(NamedTuple):
    uv: str  # empty where there is none
    work: Path  # a private folder
    link_mode: str = "copy"
    spare_pip: str = ""  # for an interpreter that brings none


def find_uv() -> str:
    """Empty if there is none, or if it does not run on this system's C library."""
    path = shutil.which(os.environ.get("TASK_AGENT_UV") or "uv") or ""
    try:
        subprocess.run([path, "--version"], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return path


def run_tool(argv: "list[str]", environment: "dict[str, str]", quiet: bool) -> "tuple[int, str]":
    output = []
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            output.append(line)
            if not quiet and not line.startswith(_UNSAID):
                os.write(2, line)
    return process.returncode, b"".join(output).decode(errors="replace")
