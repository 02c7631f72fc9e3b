"""The agent's own uv, and the one way to take packages out of its cache."""

import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from uv import find_uv_bin


@cache
def uv_path() -> str:
    return find_uv_bin()


def forget(folder: Path, names: Iterable[str]) -> None:
    """Drops every version of these, even while uv is at work. It does not get over a package deleted by hand."""
    argv = [uv_path(), "cache", "clean", "--quiet", "--no-config", "--force", f"--cache-dir={folder}"]
    subprocess.run([*argv, "--", *names], cwd="/", check=False)
