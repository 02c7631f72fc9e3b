"""Compile a folder of packages to bytecode, while a task runs on it.

usage: compile_bytecode.py SITE LOCK DONE [--sealed ROOT] [SCRIPT...]

What the scripts import comes first, since every task compiles that for itself until it is here. The rest follows at
idle priority, and the file DONE is created at the end. ROOT is the sealed folder that holds SITE, if there is one. This
file is copied and run by itself, so it imports none of its neighbours.
"""

import compileall
import fcntl
import importlib.util
import itertools
import os
import py_compile
import re
import struct
import sys
import zlib
from contextlib import suppress
from typing import Iterable, Iterator

_MAX_PROCESSES = 8
# Not indented imports, most of which wait for a function to be called.
_IMPORT = re.compile(r"\n(?:from +(\.*)([\w.]*) +)?import +(\([^)]*|[^#\n]*)")


def main(site: str, lock: str, done: str, *rest: str) -> None:
    sealed, scripts = (rest[1], rest[2:]) if rest[:1] == ("--sealed",) else (None, rest)
    with open(lock, "a") as held:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if sealed:  # if it is deleted, and another is built in its place, this process must not write there
            os.chdir(f"{sealed}/.notes")
        # One process for each processor that the task leaves.
        shares = max(1, min(len(os.sched_getaffinity(0)) - 1, _MAX_PROCESSES))
        share = _fork(shares)

        def compile_share(paths: "Iterable[str]") -> None:
            for path in itertools.islice(paths, share, None, shares):
                if sealed:
                    _compile_sealed(path, sealed)
                else:
                    compileall.compile_file(path, quiet=2)

        # Every third is left to the task at first. Else it would catch up, and both would then compile each file.
        first, again = itertools.tee(imported(scripts, site))
        compile_share(itertools.compress(first, itertools.cycle([0, 1, 1])))
        compile_share(itertools.islice(again, 0, None, 3))
        _lower_priority()
        compile_share(_sources(site))
        if share:
            os._exit(0)
        statuses = [os.wait()[1] for _ in range(1, shares)]
        if not any(statuses):  # else the next task has the rest compiled
            open(done, "w").close()


def _fork(count: int) -> int:
    """Become `count` processes, and return this one's number. The parent's is 0."""
    for number in range(1, count):
        if os.fork() == 0:
            return number
    return 0


def imported(scripts: "tuple[str, ...]", site: str) -> "Iterator[str]":
    """Yield the files of `site` that the scripts will import, in about that order, as far as their text tells."""
    roots = [*map(os.path.dirname, scripts), site, site + "/site-packages"]  # SITE may be a whole standard library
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
    """Yield every file that the import statements in `text` could mean. Most of them do not exist."""
    for dots, package, names in _IMPORT.findall("\n" + text):
        starts = [os.path.normpath(folder + "/.." * (len(dots) - 1))] if dots else roots
        for name in re.findall(r"(?:^\(?|,)\s*([\w.*]+)", names):
            for path in starts:
                for part in filter(None, f"{package}.{name}".split(".")):
                    path += "/" + part
                    yield from (path + "/__init__.py", path + ".py")


def _sources(site: str) -> "Iterator[str]":
    """Yield the Python files of `site`, without the packages' own tests, which are a large part of many."""
    for folder, subfolders, names in os.walk(site):
        subfolders[:] = sorted(set(subfolders) - {"tests", "__pycache__"})
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith(".py"))


def _compile_sealed(source: str, root: str) -> None:
    """Compile to a temporary file, list that in the journal that seals.py reads, then move it into place."""
    target, temporary = importlib.util.cache_from_source(source), f"bytecode-{os.getpid()}"
    folder = os.path.dirname(target)
    if not os.path.exists(".sealed"):
        sys.exit("the folder was retired")
    if _is_current(target, source):
        return
    with suppress(OSError, py_compile.PyCompileError):
        py_compile.compile(source, temporary, doraise=True)
        os.chmod(temporary, os.stat(temporary).st_mode & 0o444)
        with open(temporary, "rb") as file, open("bytecode", "ab", buffering=0) as journal:
            journal.write(b"%d %s\n" % (zlib.crc32(file.read()), os.fsencode(os.path.relpath(target, root))))
        with suppress(FileExistsError):
            os.mkdir(folder)
        mode = os.stat(folder).st_mode
        for _ in range(_MAX_PROCESSES):  # another of these processes may close the folder in between
            os.chmod(folder, mode | 0o200)
            with suppress(PermissionError):
                os.rename(temporary, target)
                break
        os.chmod(folder, mode & ~0o222)


def _is_current(target: str, source: str) -> bool:
    """Return whether the bytecode is up to date. A writable file is a task's, and the next check deletes it."""
    with suppress(OSError), open(target, "rb") as file:
        header, status = file.read(16), os.stat(source)
        by_hash = sys.version_info >= (3, 7) and header[4:5] in (b"\1", b"\3")
        by_time = struct.pack("<II", int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF) in header
        return (by_hash or by_time) and not os.stat(target).st_mode & 0o222
    return False


def _lower_priority() -> None:
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        if os.getsid(0) == os.getpid():  # else the kernel gives each session an equal share
            with open("/proc/self/autogroup", "w") as group:
                group.write("19")


if __name__ == "__main__":
    main(*sys.argv[1:])
