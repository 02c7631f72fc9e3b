"""Find the agent's own uv, and take packages out of uv's cache."""

import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from uv import find_uv_bin


@cache
def uv_path() -> str:
    """Return the path of the uv executable that is installed with the agent."""
    return find_uv_bin()


def remove_packages(folder: Path, names: Iterable[str]) -> None:
    """Remove every version of these packages from the cache at `folder`, even while uv is using it.

    uv must do this itself: it fails on a package that was deleted by hand.
    """
    argv = [uv_path(), "cache", "clean", "--quiet", "--no-config", "--force", f"--cache-dir={folder}"]
    subprocess.run([*argv, "--", *names], cwd="/", check=False)
