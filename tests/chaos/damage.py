"""Damage to one file of the state folder."""

import math
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

KINDS = ["zeroed", "truncated", "emptied", "deleted"]


def regular_files(state):
    files = (Path(folder, name) for folder, _, names in os.walk(state) for name in names)
    return sorted(file for file in files if file.is_file() and not file.is_symlink())


def choose_file(state, random):
    """Choose any file, folder by folder. Numbered folders count as one, or old logs would outnumber all else."""
    files, depth = regular_files(state), 0
    while len(files) > 1 and depth < max(len(file.parts) for file in files):
        groups = defaultdict(list)
        for file in files:
            groups[re.sub(r"[\w-]*\d[\w-]*", "*", "".join(file.parts[depth : depth + 1]))].append(file)
        # A group with many files is likelier than one with few, but not much.
        [files] = random.choices(list(groups.values()), [math.log(1 + len(group)) for group in groups.values()])
        depth += 1
    return random.choice(files)


def names_of(state, file):
    """Return this path, and the others in the state folder that are hard links to its file."""
    found = [file]
    for other in regular_files(state):
        with suppress(FileNotFoundError):
            if other != file and other.samefile(file):
                found.append(other)
    return found


def damage(file, kind, random):
    if kind == "deleted":
        return file.unlink()
    with file.open("r+b") as opened:
        size = os.fstat(opened.fileno()).st_size
        if kind == "zeroed":
            start = random.randrange(size or 1)
            os.pwrite(opened.fileno(), bytes(min(size - start, random.choice([100, 4096]))), start)
        else:
            opened.truncate(size // 2 if kind == "truncated" else 0)
