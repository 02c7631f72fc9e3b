"""An agent beside an engine. With Docker it is an ordinary user, as the packaged service is."""

import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest

from task_agent.node.disk.files import remove_tree, walk
from tests.rigs.clearml import Clearml
from tests.rigs.clearml_server import StandIn
from tests.rigs.engines import AS_USER, UID, Docker, Podman, RootlessPodman
from tests.support.agent import Agent
from tests.support.installing import command_for
from tests.support.netns import entered
from tests.support.waiting import wait_for

ENGINES = {"docker": lambda: Docker(gpu_hook=True), "podman": Podman, "rootless": RootlessPodman}


class Site:
    def __init__(self, kind, engine, agent):
        self.kind, self.engine, self.agent = kind, engine, agent
        self.uid = 0 if kind == "podman" else UID
        self._queues = 0

    def section(self, **options):
        """The text of a queue on this engine."""
        network = ["--network=host"] if self.kind == "rootless" else []
        options = {"host": self.engine.host, "image": self.engine.base(), **options}
        options["arguments"] = [*network, *options.get("arguments", ())]
        return f"backend = {self.engine.backend}\n{self.engine.backend} {json.dumps(options)}\n"

    def queue(self, text="", **options):
        """Adds a queue, and returns the option that selects it."""
        self._queues += 1
        self.agent.queue(f"q{self._queues}", self.section(**options) + text)
        self.agent("reload")
        return f"--queue=q{self._queues}"

    def fresh_project(self):
        self.agent.project = Path(tempfile.mkdtemp(dir=self.agent.root))
        os.chown(self.agent.project, self.uid, self.uid)

    def last(self):
        return self.agent.show(max(int(task["id"]) for task in self.agent.json("ls")))

    def strangers(self, folder):
        """What does not belong to the agent's user."""
        return [entry.path for entry in walk(folder) if entry.stat(follow_symlinks=False).st_uid != self.uid]

    @contextmanager
    def server(self):
        """A stand-in ClearML server on the loopback that the engine calls the host's."""
        with entered(self.engine.namespace.path):
            server = StandIn()
        try:
            yield Clearml(server, self.engine.namespace.prefix)
        finally:
            server.close()


@contextmanager
def open_site(kind):
    root = Path(tempfile.mkdtemp(prefix="site-"))  # pytest's own folders are closed to other users
    programs = root.with_name(f"{root.name}-venv")  # beside it, since everything in it is given to the user
    try:
        with ENGINES[kind]() as engine, Agent(root, engine.namespace.prefix) as agent:
            site = Site(kind, engine, agent)
            if site.uid:
                agent.prefix += AS_USER
                agent.command = command_for(AS_USER, programs)
            agent.configure(gpus=["0", "1"])
            agent.queue("default", site.section())
            for path in (root, *walk(root)):
                os.chown(path, site.uid, site.uid)
            agent("daemon", "--detached")
            yield site
    finally:
        remove_tree(root)
        remove_tree(programs)


@pytest.fixture(scope="module")
def sites():
    """Each is opened when it is first needed."""
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(open_site(kind)))


@pytest.fixture
def site(request, sites):
    site = sites(request.param)
    site.fresh_project()
    yield site
    print((site.agent.state / "daemon.log").read_text()[-3000:])
    wait_for(lambda: not site.engine.containers(), "the containers to be removed", 30)


def on(*kinds):
    return pytest.mark.parametrize("site", kinds or ["docker", "podman", "rootless"], indirect=True)
