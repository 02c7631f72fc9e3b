"""A folder of interpreters that uv has downloaded. Each is sealed, and verified before use, as a base is.

The caller holds a lock that keeps others from calling these functions on the same folder.
"""

from pathlib import Path
from typing import Callable

from . import seals
from .fingerprints import META


def homes(store: Path) -> "list[Path]":
    """Return the folder of each interpreter. uv also keeps links to them there, which are left out."""
    return [home for home in store.glob("[!.]*") if home.is_dir() and not home.is_symlink()]


def delete_damaged(
    store: Path,
    changes: "Callable[[Path], list[str]]",
    is_new: "Callable[[Path], bool]",
    say: "Callable[[str], None]",
) -> None:
    """Delete the interpreters that cannot be trusted, so that uv downloads them again.

    A sealed one is kept if `changes` finds none. One that was never sealed is kept if it `is_new`: a power cut may have
    left any other half written.
    """
    trash = store / ".trash"
    seals.remove(trash)
    for home in homes(store):
        sound = not changes(home) if seals.sealed_at(home) else is_new(home) and not (home / META).exists()
        if not sound:
            say(f"the downloaded {home.name} is damaged; deleting it")
            home.rename(trash)  # or a kill during the removal would leave what looks like a new download
            seals.remove(trash)


def seal_if_new(home: Path) -> None:
    if not seals.sealed_at(home):
        home.chmod(home.stat().st_mode | 0o200)
        seals.seal(home)
