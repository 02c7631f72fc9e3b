"""The command of an image that `task-agent build --entry-point` made: `report.py reuse_task|clone_task ID COMMAND...`.

No agent is there, so this marks the task as started, sends its console and sets its final status. It runs on the
image's Python, 3.6 or later, with the standard library alone.
"""

import base64
import codecs
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from typing import Any

SEND_EVERY_S = 2.0
PING_EVERY_S = 60.0
EVENT_CHARACTERS = 1 << 16
TRIES_AT_THE_END = 30


def call(endpoint: str, body: Any, content_type: str = "application/json") -> Any:
    """Call the server's API. It logs in each time, since a token may not last as long as the task."""
    pair = "{}:{}".format(*(os.environ.get(f"CLEARML_API_{kind}_KEY", "") for kind in ("ACCESS", "SECRET")))
    if pair == ":":
        authorization = "Bearer " + os.environ["CLEARML_AUTH_TOKEN"]
    elif endpoint == "auth.login":
        authorization = "Basic " + base64.b64encode(pair.encode()).decode()
    else:
        authorization = "Bearer " + call("auth.login", {})["token"]
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    request = urllib.request.Request(f"{os.environ['CLEARML_API_HOST'].rstrip('/')}/{endpoint}", data)
    request.add_header("Content-Type", content_type)
    request.add_unredirected_header("Authorization", authorization)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)["data"]


class Console:
    """Buffers the task's output for the server, so that an outage neither blocks the task nor loses a line."""

    def __init__(self, task: str) -> None:
        self.task, self.stamp, self.text = task, 0, ""
        self.events: list[str] = []
        names = ("CLEARML_API_SECRET_KEY", "CLEARML_AUTH_TOKEN")
        self.secrets = [os.environ[name] for name in names if os.environ.get(name)]

    def add(self, text: str, last: bool = False) -> None:
        self.text += text
        for secret in self.secrets:
            self.text = self.text.replace(secret, "*" * len(secret))
        # Only whole lines, so that no secret is split.
        end = len(self.text) if last else max(self.text.rfind("\n") + 1, len(self.text) - EVENT_CHARACTERS)
        if end > 0:
            self.stamp = max(self.stamp + 1, int(time.time() * 1000))  # the server orders by this alone
            event = {"type": "log", "task": self.task, "level": "info", "worker": socket.gethostname()}
            self.events.append(json.dumps({**event, "timestamp": self.stamp, "msg": self.text[:end]}))
            self.text = self.text[end:]

    def send(self) -> None:
        while self.events:
            batch = self.events[:100]
            call("events.add_batch", "\n".join(batch), "application/json-lines")
            del self.events[: len(batch)]

    def keep_sending(self, ended: threading.Event) -> None:
        pinged_at = time.monotonic()
        while not ended.wait(SEND_EVERY_S):
            try:
                self.send()
                if time.monotonic() - pinged_at > PING_EVERY_S:
                    call("tasks.ping", {"task": self.task})
                    pinged_at = time.monotonic()
            except OSError:
                continue


def begin(mode: str, task: str) -> str:
    """Mark the task, or a new clone of it, started. Return its id."""
    if not (os.environ.get("CLEARML_API_SECRET_KEY") or os.environ.get("CLEARML_AUTH_TOKEN")):
        sys.exit("error: the image holds no credentials\nhint: add -e CLEARML_API_ACCESS_KEY -e CLEARML_API_SECRET_KEY")
    try:
        document = call("tasks.get_by_id", {"task": task})["task"]
        if mode == "clone_task":
            task = call("tasks.clone", {"task": task, "new_task_name": f"Clone of {document['name']}"})["id"]
        elif document["status"] == "queued":
            call("tasks.dequeue", {"task": task})
        call("tasks.started", {"task": task, "force": True})
    except OSError as error:
        sys.exit(f"error: task {task} cannot be started on {os.environ['CLEARML_API_HOST']}: {error}")
    return task


def main(mode: str, task: str, *command: str) -> int:
    task = begin(mode, task)
    environment = {**os.environ, "CLEARML_TASK_ID": task, "CLEARML_LOG_TASK_TO_BACKEND": "0"}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0)
    assert process.stdout
    stopped, ended, console = threading.Event(), threading.Event(), Console(task)

    def stop(number: int, frame: object) -> None:
        stopped.set()
        process.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    sender = threading.Thread(target=console.keep_sending, args=(ended,), daemon=True)
    sender.start()
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    while True:
        exited = process.poll() is not None  # something that it left behind may hold the pipe open
        if select.select([process.stdout], [], [], 0 if exited else 0.5)[0]:
            data = process.stdout.read(EVENT_CHARACTERS)
            if not data:
                break
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            console.add(decode(data))
        elif exited:
            break
    code = process.wait()
    code = 128 - code if code < 0 else code
    ended.set()
    sender.join()
    console.add("", last=True)
    status = "stopped" if stopped.is_set() else "failed" if code else "completed"
    for _ in range(TRIES_AT_THE_END):
        try:
            console.send()
            if call("tasks.get_by_id", {"task": task})["task"]["status"] == "in_progress":  # or its owner has ended it
                call(f"tasks.{status}", {"task": task, "force": True, "status_message": f"exit code {code}"})
            return code
        except OSError as error:
            print(f"task-agent: the result is not reported yet: {error}", file=sys.stderr)
            time.sleep(SEND_EVERY_S)
    return code or 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
