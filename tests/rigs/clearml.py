"""A ClearML server as its users see it, and ClearML's own programs.

The fixture `clearml` is the stand-in, or the real server whose clearml.conf TASK_AGENT_TEST_CLEARML_CONFIG names.
`stand_in` is always the stand-in, for tests that inject faults through its `server`.
"""

import json
import os
import shlex
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from task_agent.clearml.config.server import Server
from task_agent.clearml.source.api import ClearmlApi
from tests.rigs.clearml_server import KEY, SECRET, StandIn
from tests.support.gates import SCRIPT
from tests.support.netns import Namespace, entered
from tests.support.rigs import cached, python_tools
from tests.support.waiting import wait_for

REAL_CONFIG = os.environ.get("TASK_AGENT_TEST_CLEARML_CONFIG")
SDK = "clearml==2.4.2"
UPLOADS_AND_WAITS = """\
import clearml, time
clearml.Task.init("tests", "ignored").upload_artifact("result", "x", wait_on_upload=True)
print("ready")
time.sleep(1000)
"""
ENDED = ("completed", "failed", "stopped", "published")


class Clearml:
    """`server` is a StandIn. Without one, it is the real server. `prefix` starts a command where it can reach it."""

    def __init__(self, server=None, prefix=()):
        self.server, self.prefix = server, list(prefix)
        if server:
            urls = {"api_server": server.api_url, "web_server": server.api_url, "files_server": server.files_url}
            self.config = {"api": {**urls, "credentials": {"access_key": KEY, "secret_key": SECRET}}}
            self.call = server.call
        else:
            from pyhocon import ConfigFactory

            self.config = {"api": json.loads(json.dumps(ConfigFactory.parse_file(REAL_CONFIG)["api"]))}
            self.call = ClearmlApi(Server.of(self.config)).call
        self.queue_name = f"test-{uuid.uuid4().hex[:8]}"
        self.queue = self.create_queue(self.queue_name)

    def write_config(self, path, text=""):
        Path(path).write_text(f"api {json.dumps(self.config['api'], indent=2)}\n{text}\n")
        return path

    def serve(self, agent, text="", name="remote"):
        """Gives the agent a queue that serves this one. The daemon is the caller's to start."""
        agent.prefix = agent.prefix or self.prefix
        config = self.write_config(agent.config / f"{name}.clearml")
        section = f'clearml {{ config_file = "{config}", queue = "{self.queue_name}" }}'
        agent.queue(name, f"source = clearml\n{section}\n{text}\n")

    def start(self, agent, text=""):
        self.serve(agent, text)
        agent("daemon", "--detached")

    def create_queue(self, name):
        return self.call("queues.create", name=name)["id"]

    def create(self, source="", script=None, name="test", **fields):
        """A draft. By default `source` is its standalone script."""
        script = {"repository": "", "entry_point": "job.py", "working_dir": ".", "diff": source, **(script or {})}
        return self.call("tasks.create", name=name, type="training", script=script, **fields)["id"]

    def enqueue(self, task, queue=None):
        self.call("tasks.enqueue", task=task, queue=queue or self.queue)
        return task

    def submit(self, source="", script=None, queue=None, **fields):
        return self.enqueue(self.create(source, script, **fields), queue)

    def submit_gated(self, gates, name, queue=None):
        """A task of `gates`, which prints "begun", and "ended" once it is released."""
        entry_point = shlex.join(["gate.sh", SCRIPT, str(gates.folder), name])
        script = {"binary": "sh", "entry_point": entry_point}
        return self.submit('exec sh -c "$@"', script, queue, name=f"gated {name}")

    def task(self, task):
        return self.call("tasks.get_by_id", task=task)["task"]

    def status(self, task):
        return self.call("tasks.get_all", id=[task], only_fields=["status"])["tasks"][0]["status"]

    def entries(self, queue=None):
        return [entry["task"] for entry in self.call("queues.get_by_id", queue=queue or self.queue)["queue"]["entries"]]

    def events(self, task):
        found, query = [], {"task": task, "navigate_earlier": False}
        while page := self.call("events.get_task_log", **query)["events"]:
            found += page
            query["from_timestamp"] = page[-1]["timestamp"]
        return found

    def log(self, task):
        return "".join(event["msg"] for event in self.events(task))

    def download(self, url):
        if self.server:
            return self.server.files[unquote(urlsplit(url).path).lstrip("/")]
        return ClearmlApi(Server.of(self.config)).download(url, 1 << 20)

    def workers(self):
        """Those that serve this queue, by id."""
        everyone = self.call("workers.get_all")["workers"]
        return {w["id"]: w for w in everyone if self.queue in (queue["id"] for queue in w.get("queues", ()))}

    def wait(self, task):
        wait_for(lambda: self.status(task) in ENDED, f"task {task} to end on the server")
        return self.task(task)

    def wait_for_output(self, task, text):
        def seen():
            ended, log = self.status(task) in ENDED, self.log(task)  # the final status follows the last line
            assert text in log or not ended, f"the task ended without printing {text!r}:\n{log}"
            return text in log

        wait_for(seen, f"{text!r} in the server's log of task {task}")


@contextmanager
def isolated_server(real=True):
    """ClearML's programs call outside hosts, so they and the stand-in get a network that has only loopback.

    A real server is not moved: run the tests in a namespace that holds it.
    """
    if real and REAL_CONFIG:
        yield Clearml()
        return
    with Namespace() as namespace:
        with entered(namespace.path):
            server = StandIn()
        try:
            yield Clearml(server, namespace.prefix)
        finally:
            server.close()


@pytest.fixture
def clearml():
    with isolated_server() as server:
        yield server


@pytest.fixture
def stand_in():
    """On this machine's loopback, where the tests' own process reaches it. Not for ClearML's programs."""
    server = StandIn()
    yield Clearml(server)
    server.close()


def sdk_tools():
    """A virtual environment with the SDK and `clearml-task`."""
    return python_tools("clearml-sdk", SDK)


def stock_agent():
    return python_tools("clearml-agent", "clearml-agent==3.0.3") / "bin/clearml-agent"


def wheels(name, *requirements):
    """A folder with these packages and all that they need, for installers that have no network."""

    def build(folder):
        pip = [sdk_tools() / "bin/python", "-m", "pip"]
        subprocess.run([*pip, "download", "--quiet", "--only-binary=:all:", "-d", folder, *requirements], check=True)

    return cached(f"wheels-{name}", (str(sdk_tools()), requirements), build)
