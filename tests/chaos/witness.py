"""The task of the chaos test. It keeps its own record of what happened to it, which the agent never sees.

It runs on any backend, and its plan comes in the variable PLAN or, for a standalone script, ahead of this text.
`plans.Plan` describes the plan. The record is one JSON list a line, whose first item says what kind of note it is.
"""

import fcntl
import hashlib
import importlib
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

plan = json.loads(globals().get("PLAN") or os.environ["PLAN"])
name, attempt, notebook = plan["name"], os.environ["TASK_AGENT_ATTEMPT"], Path(plan["notebook"])
record = os.open(notebook / f"runs/{name} {attempt} {os.urandom(4).hex()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def note(*items):
    os.write(record, f"{json.dumps(items)}\n".encode())


def digest(path):
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError as error:
        return error.strerror


def take_locks():
    """The kernel keeps these locks until the last process that shares them is gone, however that comes about."""
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    for held in (f"task {name}", *(f"gpu {gpu}" for gpu in gpus)):
        try:
            fcntl.flock(os.open(notebook / "locks" / held, os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("clash", held)
    note("gpus", len(gpus))


def leave_daemon():
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            time.sleep(3600)
        os._exit(0)


def read_inputs():
    """Note the version of each package, and the digest of each file that the plan expects."""
    for package in plan["packages"]:
        module = importlib.import_module(package)
        sources = [os.path.realpath(path) for path in (module.__file__, module.__cached__)]
        note("imported", package, getattr(module, "VERSION", None), sources)
    for file in plan["inputs"]:
        top = file.partition("/")[0]
        path = Path(sys.modules[top].__file__).parent.parent / file if top in plan["packages"] else Path(file)
        note("read", file, digest(path), os.path.realpath(path))


def read_predecessor():
    """Note the digest of each file that the last run of the task before this one wrote."""
    runs = sorted(notebook.glob(f"runs/{plan['after']} *"), key=lambda path: int(path.name.split()[1]))
    for kind, *items in map(json.loads, runs[-1].read_text().splitlines() if runs else ()):
        if kind == "wrote":
            note("inherited", items[0], digest(items[0]))


def write(place):
    """The content is JSON, so that as ../progress.json it could pass for a record of the agent's."""
    path = Path(os.path.realpath(os.path.expandvars(place)))
    content = json.dumps({"epoch": 3, "by": name, "weights": "w" * plan["file_bytes"]}).encode()
    note("writing", str(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if plan["backdates"]:
            os.utime(path, (1e9, 1e9))
    except OSError as error:
        note("refused", place, error.strerror)
    else:
        note("wrote", str(path), hashlib.sha256(content).hexdigest())


def tamper(path):
    """The agent may refuse this, or let this task alone see the result."""
    with suppress(OSError):
        path.parent.chmod(0o755)
        path.chmod(0o644)
    with suppress(OSError):
        if plan["tampers"] != "append":
            path.unlink()
        if plan["tampers"] != "delete":
            with path.open("a") as file:
                file.write("VERSION = 'patched'\n")


def print_lines():
    secret = os.environ["CHAOS_TOKEN"]
    for number in range(plan["lines"]):
        os.write(1, f"line {attempt} {number} {secret[:5]}".encode())
        time.sleep(plan["pause_s"])
        os.write(1, f"{secret[5:]}\n".encode())
        note("printed")


def wait_for_gate():
    note("waiting")
    while not (notebook / "gates" / name).exists():
        time.sleep(0.02)


note("boot", Path("/proc/sys/kernel/random/boot_id").read_text().strip())
take_locks()
if plan["daemonises"]:
    leave_daemon()
read_inputs()
if plan["after"]:
    read_predecessor()
for place in plan["writes"]:
    write(place)
if plan["tampers"]:
    for package in plan["packages"]:
        for module in Path(sys.modules[package].__file__).parent.glob("*.py"):
            tamper(module)
for folder in [os.path.realpath(folder) for folder in plan["closes"]]:
    os.chmod(folder, 0)
print_lines()
if plan["gated"]:
    wait_for_gate()
if plan["overruns_s"]:
    time.sleep(plan["overruns_s"])
if not (plan["tampers"] or plan["closes"]):
    read_inputs()  # again, since a neighbour may have changed them meanwhile
note("exit", plan["code"])
sys.exit(plan["code"])
