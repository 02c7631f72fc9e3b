"""What each task of a storm is to do, and the projects and packages that it is given."""

import hashlib
import json
import os
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.support.wheels import build_wheel

WITNESS = Path(__file__).with_name("witness.py").read_text()
OUTPUT = "$TASK_AGENT_OUTPUT_DIR/model.pt"
IN_THE_CODE = ["model.pt", "runs/1/model.pt", "settings.json"]  # the last is also in the project
AROUND_THE_CODE = [
    *("../progress.json", "../task.log", "../secrets", "../launched", "../results/model.pt"),
    *("../backend/record", "../private/model.pt", "../env/model.pt"),
    *("../../model.pt", "../../2/progress.json", "../../2/code/model.pt"),
]
CLOSED = [["."], [".."], ["../.."], [".", "..", "../.."]]


@dataclass
class Plan:
    name: str
    notebook: str  # the folder for its notes and locks, which never loses power
    queue: str
    gpus: int
    lines: int = 1
    pause_s: float = 0  # in the middle of each line
    code: int = 0
    gated: bool = False  # it runs until the storm opens its gate
    overruns_s: float = 0  # it gets a timeout of one second, and ends by itself after this long
    daemonises: bool = False
    after: str = ""  # the name of a task whose files it reads
    packages: dict[str, str] = field(default_factory=dict)  # name: version
    inputs: dict[str, str] = field(default_factory=dict)  # file of its code or of a package: digest
    tampers: str = ""  # "append", "replace" or "delete": what it does to the modules of its packages
    link: str = ""  # a folder for --link
    in_place: bool = False
    writes: list[str] = field(default_factory=list)
    file_bytes: int = 100
    backdates: bool = False  # its files get an old time, as from `cp -p` or `tar x`
    closes: list[str] = field(default_factory=list)  # folders for `chmod 000`

    def json(self):
        return json.dumps(asdict(self))

    def requirements(self):
        return [f"{name}=={version}" for name, version in self.packages.items()]


def draw_plain(random):
    """Return the fields of a task that any backend can run."""
    return {
        "lines": random.choice([1, 10, 40]),
        "pause_s": random.choice([0, 0.005, 0.03]),
        "code": random.choice([0, 0, 0, 3]),
        "daemonises": random.random() < 0.2,
    }


def draw_hostile(random, name, queue, earlier, data):
    """Return more fields, for a task that does what careless scripts do. `data` is a folder on another disk."""
    # New versions keep coming, so that there is always a build that a cut or a kill can fall on.
    version = f"{len(earlier) // 8 + random.randrange(2)}.0"
    fields = {
        "packages": random.choice([{}, {"alpha": version}, {"alpha": version, "beta": "1.0"}, {"beta": "1.0"}]),
        "tampers": random.choice(["append", "replace", "delete"]) if random.random() < 0.15 else "",
        "writes": random.sample([OUTPUT, *IN_THE_CODE, *AROUND_THE_CODE, f"{data}/{name}.pt"], random.randrange(4)),
        "file_bytes": random.choice([0, 5000, 300_000]),
        "backdates": random.random() < 0.2,
        "closes": random.choice(CLOSED) if random.random() < 0.1 else [],
    }
    if queue == "remote":
        return fields
    kind = random.choices(["link", "in place", "after", "overruns", "none"], weights=[2, 2, 3, 1, 8])[0]
    if kind == "link":
        fields.update(link=f"{data}/linked", writes=[*fields["writes"], f"linked/{name}.pt"])
    elif kind == "in place":
        fields.update(in_place=True, closes=[], writes=random.sample([OUTPUT, *IN_THE_CODE], 2))
    elif kind == "overruns":
        fields.update(overruns_s=60)
    elif kind == "after":
        readable = [plan.name for plan in earlier[-6:] if plan.writes and not plan.closes and plan.queue != "remote"]
        fields.update(after=random.choice(readable or [""]))
    return fields


def provide_packages(plan, wheels):
    """Build the plan's wheels, and add their files to its inputs."""
    for name, version in plan.packages.items():
        files = {
            f"{name}/__init__.py": f"VERSION = {version!r}\n",
            f"{name}/layers.py": f"# {name} {version}\n" * 500,
            f"{name}/table.bin": f"{version} {name}\n" * 2000,
        }
        if not any(wheels.glob(f"{name}-{version}-*")):
            wheel = build_wheel(wheels.parent / "unfinished-wheels", name, version, files=files)
            wheel.rename(wheels / wheel.name)  # an installer may be reading that folder
        plan.inputs.update(digests(files))


def provide_code(plan, project):
    """Write a revision of the project that is this plan's alone, and add its files to the plan's inputs."""
    files = {"witness.py": WITNESS, "revision.txt": f"as submitted for {plan.name}\n" * 50}
    if not project.exists():
        project.mkdir()
        (project / "witness.py").write_text(WITNESS)
        (project / "settings.json").write_text("{}")
        if not plan.in_place:
            commit_all(project)
    (project / "revision.txt").write_text(files["revision.txt"])
    plan.inputs.update(digests(files))
    if plan.in_place:  # the user saved these long before any power cut
        for path in (*project.iterdir(), project, project.parent):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


def commit_all(project):
    git = ["git", "-C", project, "-c", "user.name=Tester", "-c", "user.email=tester@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *command], check=True, env={"PATH": os.environ["PATH"]})


def digests(files):
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
