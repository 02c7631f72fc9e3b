"""The task of the chaos test. It keeps its own record of what happened to it, which the agent never sees.

It runs on any backend, and its plan comes in the variable PLAN or, for a standalone script, ahead of this text.
"""

import fcntl
import json
import os
import signal
import sys
import time

plan = globals().get("PLAN") or json.loads(os.environ["PLAN"])
name, attempt = plan["name"], os.environ["TASK_AGENT_ATTEMPT"]
record = os.open(
    f"{plan['folder']}/runs/{name} {attempt} {os.urandom(4).hex()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND
)


def note(text):
    os.write(record, f"{text}\n".encode())


# The kernel keeps these locks until the last process that shares them is gone, however that comes about.
gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
for held in (f"task {name}", *(f"gpu {gpu}" for gpu in gpus)):
    try:
        fcntl.flock(os.open(f"{plan['folder']}/locks/{held}", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note(f"clash {held}")
note(f"gpus {len(gpus)}")

if plan["daemonises"] and os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        time.sleep(3600)
    os._exit(0)

secret = os.environ["CHAOS_TOKEN"]
for number in range(plan["lines"]):
    os.write(1, f"line {attempt} {number} {secret[:5]}".encode())
    time.sleep(plan["pause_s"])
    os.write(1, f"{secret[5:]}\n".encode())
    note(f"printed {number + 1}")
note(f"exit {plan['code']}")
sys.exit(plan["code"])
