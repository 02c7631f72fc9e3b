"""A warm checkout, beside `git clone` from a local mirror and beside copying a cached clone, as clearml-agent does."""

import subprocess
from pathlib import Path

from benchmarks.harness import make_repository, report, runs, timed, workspace
from tests.rigs.git import Checkouts


def measure(root: Path, files: int, file_bytes: int) -> None:
    origin, target = root / "origin", root / "target"
    commit = make_repository(origin, files, file_bytes)
    checkout = Checkouts(root)

    def shell(script: str) -> None:
        subprocess.run(["sh", "-ec", script], cwd=root, check=True)

    shell("git clone -q --mirror origin mirror; git clone -q origin clone")
    contenders = {
        "task-agent": lambda: checkout(origin, commit=commit),
        "git clone from a mirror": lambda: shell("git clone -q mirror target"),
        "fetch, copy the clone, check out": lambda: shell(
            f"git -C clone fetch -q --all --tags; cp -a clone target; git -C target checkout -q --force {commit}"
        ),
    }
    checkout(origin, commit=commit)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs(5)):
        for name, contender in contenders.items():
            samples[name].append(timed(contender))
            # Moved, not deleted: ext4 is slow to hand out inodes that were just freed.
            if target.exists():
                target.rename(root / f"{name} {len(samples[name])}")
    report(f"Warm checkout of {files:,} files, {files * file_bytes / 1e6:.0f} MB", samples)


if __name__ == "__main__":
    for size in ((2000, 10_000), (50_000, 2000)):
        with workspace() as folder:
            measure(folder, *size)
