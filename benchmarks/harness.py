"""The work that all benchmarks share, and how their figures are taken and printed."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from task_agent.node.disk.files import remove_tree
from tests.support.rigs import cached, python_tools

PACKAGES = ("numpy", "pandas", "scipy", "scikit-learn")
# Prints when its first line ran and, if BENCH_IMPORTS is set, when its imports were done.
SCRIPT = """\
import os, time
print("FIRST", time.time(), flush=True)
if os.environ.get("BENCH_IMPORTS"):
    import numpy, pandas, scipy.stats, sklearn.ensemble
    print("IMPORTED", time.time(), flush=True)
"""


@contextmanager
def workspace() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="task-agent-bench-", dir="/var/tmp"))
    try:
        yield folder
    finally:
        remove_tree(folder)


def wheelhouse(*more: str) -> Path:
    """Wheels of PACKAGES and `more` on local disk, so that no figure includes a download."""
    wanted = (*PACKAGES, *more)
    download = [python_tools("pip") / "bin/pip", "download", "-qq", "--only-binary=:all:", *wanted, "--dest"]
    return cached("wheels", (sys.version, wanted), lambda folder: subprocess.run([*download, folder], check=True))


def make_repository(
    folder: Path, files: int = 2000, file_bytes: int = 10_000, lists: dict[str, str] | None = None
) -> str:
    """Commits SCRIPT as train.py, `lists` or else a requirements.txt, and that many others. Returns the commit."""
    words = [f"name{number}" for number in range(5000)]
    choose = random.Random(0).choices
    for number in range(files):
        path = folder / f"src/part{number % max(files // 40, 1)}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {' '.join(choose(words, k=file_bytes // 9))}\n")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(SCRIPT)
    for name, text in (lists or {"requirements.txt": "\n".join(PACKAGES) + "\n"}).items():
        (folder / name).write_text(text)
    git = ["git", "-C", str(folder), "-c", "user.name=bench", "-c", "user.email=bench@example.org", "-c", "gc.auto=0"]
    for arguments in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Work"], ["gc", "-q"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def stamp(output: str, label: str = "FIRST") -> float:
    """The time that SCRIPT printed under this label."""
    return float(next(line.split()[1] for line in output.splitlines() if line.startswith(f"{label} ")))


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def runs(default: int) -> int:
    return int(os.environ.get("BENCH_RUNS", default))


def table(title: str, samples: dict[str, Sequence[float]], unit: str = "s", against: float = 0) -> None:
    """Median and range of each row."""
    print(f"\n{title}")
    for name, values in samples.items():
        median = statistics.median(values)
        spread = f"({min(values):.3f} to {max(values):.3f}, n={len(values)})"
        ratio = f"{median / against:7.2f}x" if against else ""
        print(f"  {name:<48}{median:9.3f} {unit:<4}{spread:<32}{ratio}", flush=True)


def report(title: str, samples: dict[str, Sequence[float]], unit: str = "s") -> None:
    """A table of contenders, each with its ratio to the first, which is task-agent."""
    table(title, samples, unit, against=statistics.median(next(iter(samples.values()))))


def main(*parts: Callable[[Path], None]) -> None:
    """Runs the parts that the command line names, or else all, each in a folder of its own."""
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with workspace() as folder:
                part(folder)
