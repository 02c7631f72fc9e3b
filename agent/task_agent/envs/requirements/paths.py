"""Resolve the paths of requirements that name a file or a folder."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
# Where an earlier run of a recorded task had its checkout: under another agent (clearml-agent), or under this one.
_OLD_CHECKOUT = re.compile(r".*?/(?:task_repository/[^/]+|tasks/[0-9a-f]{32}/\d+/code)(?=/|$)")
# conda-build works in NAME_TIMESTAMP/work, and `pip freeze` gives that as the origin of a conda package.
_CONDA_BUILD = re.compile(r"(/(conda-bld|feedstock_root|croot)\b.*|_\d{10,})/work(/|$)")


def path_in(url: str) -> str:
    """Return the path of a `file:` URL. What stands in the host's place, as in file://./sub, starts a relative one."""
    parts = urlsplit(url)
    return unquote(parts.path if parts.netloc in ("", "localhost") else parts.netloc + parts.path)


def is_conda_build(path: str) -> bool:
    """Return whether the path only records where a conda package was built."""
    return bool(_CONDA_BUILD.search(path))


def in_own_checkout(path: Path, root: Path) -> Path:
    """Redirect a path in an earlier task's checkout, which is gone or holds another commit, to the code at `root`."""
    old = _OLD_CHECKOUT.match(str(path))
    return root / path.relative_to(old[0]) if old and not path.is_relative_to(root) else path


def locate(path: str, folder: Path, root: Path) -> str:
    """Return where a path in a list in `folder` leads: `.` or `./sub` in the code at `root`, else an absolute path.

    pip goes by the folder that it is run from, which is either the list's or the root.
    """
    path = os.path.expanduser(path)
    near, far = (Path(os.path.normpath(start / path)) for start in (folder, root))
    if os.path.isabs(path):
        near = far = in_own_checkout(near, root)
    is_project = [any((place / name).exists() for name in PROJECT_FILES) for place in (near, far)]
    chosen = far if (far.exists() and not near.exists()) or is_project == [False, True] else near
    if not chosen.is_relative_to(root):
        return str(chosen)
    return "." if chosen == root else f"./{chosen.relative_to(root)}"
