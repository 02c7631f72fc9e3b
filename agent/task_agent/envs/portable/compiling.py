"""usage: compiling.py SITE LOCK DONE [SCRIPT...]   Compiles a base at idle priority, while a task runs on it.

What the scripts import comes first, since the task is about to compile that itself.
It is copied and run by itself, so it imports none of its neighbours.
"""

import compileall
import fcntl
import itertools
import os
import re
import sys
from contextlib import suppress
from typing import Iterator

_MOST_PROCESSES = 8
# Not those that are indented, most of which wait for a function to be called.
_IMPORT = re.compile(r"\n(?:from +(\.*)([\w.]*) +)?import +(\([^)]*|[^#\n]*)")


def main(site: str, lock: str, done: str, *scripts: str) -> None:
    _give_way()
    with open(lock, "a") as held:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # One process for each processor that the task leaves.
        shares = max(1, min(len(os.sched_getaffinity(0)) - 1, _MOST_PROCESSES))
        share = next((share for share in range(1, shares) if os.fork() == 0), 0)
        # Every third is left to the task. Else it would catch up, and both would then compile each file.
        _compile(itertools.compress(imported(scripts, site), itertools.cycle([0, 1, 1])), share, shares)
        _compile(_sources(site), share, shares)
        if share:
            os._exit(0)
        statuses = [os.wait()[1] for _ in range(1, shares)]
        if not any(statuses):  # else the next task has the rest compiled
            open(done, "w").close()


def imported(scripts: "tuple[str, ...]", site: str) -> "Iterator[str]":
    """The files of `site` that the scripts will import, in about that order, as far as their text tells."""
    roots = [*map(os.path.dirname, scripts), site]
    tried, pending = set(), list(scripts)[::-1]
    while pending:
        path = pending.pop()
        if path not in tried and os.path.isfile(path):
            with suppress(OSError), open(path, encoding="latin-1") as file:
                pending += list(_imports(file.read(), os.path.dirname(path), roots))[::-1]
            if path.startswith(site + "/"):
                yield path
        tried.add(path)


def _imports(text: str, folder: str, roots: "list[str]") -> "Iterator[str]":
    """Every file that its import statements could mean. Most do not exist."""
    for dots, package, names in _IMPORT.findall("\n" + text):
        starts = [os.path.normpath(folder + "/.." * (len(dots) - 1))] if dots else roots
        for name in re.findall(r"(?:^\(?|,)\s*([\w.*]+)", names):
            for path in starts:
                for part in filter(None, f"{package}.{name}".split(".")):
                    path += "/" + part
                    yield from (path + "/__init__.py", path + ".py")


def _sources(site: str) -> "Iterator[str]":
    """Without the packages' own tests, which are a large part of many."""
    for folder, subfolders, names in os.walk(site):
        subfolders[:] = sorted(set(subfolders) - {"tests", "__pycache__"})
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith(".py"))


def _compile(paths: "Iterator[str]", share: int, shares: int) -> None:
    for path in itertools.islice(paths, share, None, shares):
        compileall.compile_file(path, quiet=2)


def _give_way() -> None:
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        if os.getsid(0) == os.getpid():  # else the kernel gives each session an equal share
            with open("/proc/self/autogroup", "w") as group:
                group.write("19")


if __name__ == "__main__":
    main(*sys.argv[1:])
