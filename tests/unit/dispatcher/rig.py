"""The real dispatcher, with its sockets and its database, on the test's own thread.

What it talks to is scripted: the clock, circus, the workers and one source.
"""

import json
import os
import time

import msgspec
import zmq
from msgspec.structs import replace

from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.janitor import Janitor
from task_agent.dispatcher.recovery.state_folder import repair_state_folder
from task_agent.dispatcher.requests.server import RequestServer
from task_agent.dispatcher.sources.contract import Offer, Source
from task_agent.model.attempt import Handle, Outcome, Reason
from task_agent.model.task import Command, TaskSpec
from task_agent.node.attempts import live_attempts
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths
from task_agent.protocol import messages as m
from task_agent.protocol.connection import decode_reply
from task_agent.protocol.loop import Loop
from task_agent.protocol.sockets import control_socket, endpoint, new_socket, workers_socket
from tests.support.clock import MovableClock


def spec(*args, **fields):
    return TaskSpec("t", Command("program", args or ("true",)), **fields)


def sweep(size, **fields):
    return m.Submit(os.urandom(8).hex(), spec("echo", "{n}"), sweep={"n": tuple(map(str, range(size)))}, **fields)


class ScriptedSource(Source):
    """Offers what is in `waiting`, by queue. A method raises for each queue or task that `broken` has for it."""

    waiting, broken = {}, {}

    def _check(self, method, subject):
        if subject in self.broken.get(method, ()):
            raise RuntimeError(f"{method} of {subject}")

    def offers(self, queue):
        self._check("offers", queue)
        return [Offer(task) for task in self.waiting.get(queue, ())]

    def problem(self, queue):
        self._check("problem", queue)
        return ""

    def depth(self, queue):
        self._check("depth", queue)
        return len(self.waiting.get(queue, ()))

    def claim(self, attempt):
        self._check("claim", attempt.task)
        self.waiting[attempt.queue.name].remove(attempt.task)
        if attempt.task not in self.broken.get("answer", ()):
            self.context.claimed(attempt.id, spec(*self.broken.get("arguments", ()), gpus=self.broken.get("gpus")))

    def update(self, attempts, workers):
        for attempt in attempts:
            self._check("update", attempt.task)
            if attempt.outcome:
                self.context.reported(attempt.id)


class ScriptedWorker:
    """Speaks a worker's protocol and leaves its records. Its attempts run until the test ends them."""

    def __init__(self, rig, name):
        self.rig, self.name, self.attempts, self.queues, self.silent = rig, name, {}, None, False
        self.socket = new_socket(zmq.DEALER)
        self.socket.identity, self.socket.probe_router = name.encode(), True
        self.socket.connect(endpoint(workers_socket(rig.paths)))

    def listen(self):
        while not self.silent and self.socket.poll(0):
            message = msgspec.msgpack.decode(self.socket.recv_multipart()[1], type=m.Assign)
            for attempt in message.attempts:
                self._take(attempt)
            if message.queues is not None:
                self.queues = message.queues
                self.report()

    def _take(self, attempt):
        folder = AttemptFolder.of(self.rig.paths, attempt.id)
        if folder.progress.exists():
            progress = msgspec.json.decode(folder.progress.read_bytes(), type=type(attempt.progress))
        else:
            self.rig.launched.append(attempt.id)
            handle = Handle("venv", attempt.id)
            progress = replace(attempt.progress, attempt=attempt.id, started_at=self.rig.clock.wall(), handle=handle)
        self.attempts[attempt.id] = replace(attempt, progress=progress)
        if not progress.ended_at:
            live_attempts.register(self.rig.paths, attempt)
        if attempt.stop and not progress.ended_at:
            self.end(attempt.id, attempt.stop.reason)
        else:
            self.update(attempt.id)

    def update(self, id, **fields):
        progress = replace(self.attempts[id].progress, **fields)
        self.attempts[id] = replace(self.attempts[id], progress=progress)
        AttemptFolder.of(self.rig.paths, id).progress.write_bytes(msgspec.json.encode(progress))
        self.report(with_held=False)

    def end(self, id, reason, **fields):
        live_attempts.unregister(self.rig.paths, id)
        now = self.rig.clock.now()
        self.update(id, outcome=Outcome(reason), ended_at=now.wall, ended=now, **fields)

    def report(self, with_held=True):
        progress = {id: attempt.progress for id, attempt in self.attempts.items()}
        self.attempts = {id: attempt for id, attempt in self.attempts.items() if not attempt.outcome}
        held = {id: attempt.stop for id, attempt in self.attempts.items()} if with_held else None
        problems = {queue.name: "" for queue in self.queues or ()}
        report = m.Report(os.getpid(), progress, held, problems, introduced=self.queues is not None)
        self.socket.send_multipart([m.PROTOCOL, msgspec.msgpack.encode(report)])
        self.rig.reports_sent += 1


class Rig:
    def __init__(self, root):
        self.paths = Paths(root / "config", root / "state", root / "cache")
        (self.paths.config / "queues.d").mkdir(parents=True)
        self.database = self.paths.internal / "tasks.db"
        self.clock, self.workers, self.launched, self.killed = MovableClock(), {}, [], []
        self.dispatcher, self.starts, self.reports_sent, self.replies = None, 0, 0, {}
        self.configure()

    def configure(self, gpus=(), **queues):
        (self.paths.config / "agent.conf").write_text(f"gpus.devices = {json.dumps(gpus)}\ndisk.min_free = 1MB")
        for old in (self.paths.config / "queues.d").iterdir():
            old.unlink()
        for name, text in queues.items():
            (self.paths.config / f"queues.d/{name}.conf").write_text(text)

    # What circus does

    def set_children(self, children):
        for _, name in children:
            if name not in self.workers:
                self.workers[name] = ScriptedWorker(self, name)

    def kill(self, child):
        self.killed.append(child[1])
        self.workers.pop(child[1]).socket.close()

    # The dispatcher's life

    def start(self):
        self.starts += 1
        repair_state_folder(self.paths)
        self.loop = Loop(self.clock.uptime)
        self.dispatcher = Dispatcher(self.paths, self.loop, self.clock, self)
        self.server = RequestServer(self.dispatcher, Janitor(self.dispatcher))
        self.client = new_socket(zmq.DEALER)
        self.client.connect(endpoint(control_socket(self.paths)))
        self.until(lambda: self.workers and all(worker.pid for worker in self.dispatcher.workers.by_name.values()))
        self.settle()
        return self

    def stop(self):
        """Its workers go too, as with a real daemon, and their attempts go on."""
        if self.dispatcher:
            self.dispatcher.close()
            self.dispatcher.store.close()
            for socket in (self.client, *self.loop._readers, *(worker.socket for worker in self.workers.values())):
                socket.close()
        self.dispatcher, self.workers = None, {}

    def turn(self, wait_s=0.002):
        self.loop.turn(min(self.dispatcher.step(), wait_s))
        for worker in list(self.workers.values()):
            worker.listen()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, "timed out"
            self.turn()
        return result

    def settle(self):
        """Turns the loop until the dispatcher and the workers have nothing more to tell each other."""

        def is_quiet():
            before = self.dispatcher.store.revision, self.reports_sent
            for _ in range(2):  # all sockets share one thread, so a reply comes after what was sent before it
                self.call(m.GetStatistics())
            is_checking = self.dispatcher.recovery.in_doubt and not self.dispatcher.recovery.problem
            return not is_checking and before == (self.dispatcher.store.revision, self.reports_sent)

        self.until(lambda: is_quiet() and is_quiet())

    def pass_time(self, seconds, step_s=None):
        """Workers that are not silent keep up their heartbeat."""
        for _ in range(round(seconds / (step_s or seconds))):
            self.clock.advance(step_s or seconds)
            for worker in self.workers.values():
                if not worker.silent:
                    worker.report()
            self.settle()

    # Requests

    def send(self, request):
        id = os.urandom(8)
        self.client.send_multipart([m.PROTOCOL, id, msgspec.msgpack.encode(request)])
        return id

    def has_reply(self, id):
        while self.client.poll(0):
            _, replied_to, *reply = self.client.recv_multipart()
            self.replies[replied_to] = reply
        return id in self.replies

    def reply(self, id, request):
        self.until(lambda: self.has_reply(id))
        return decode_reply(request, *self.replies.pop(id))

    def call(self, request):
        return self.reply(self.send(request), request)

    def submit(self, *args, queue=None, after=(), **fields):
        [id] = self.call(m.Submit(os.urandom(8).hex(), spec(*args, **fields), queue, tuple(after))).ids
        self.settle()
        return id

    def run(self, *args, wrote=(), **fields):
        """Submits a task and lets it complete."""
        id = self.submit(*args, **fields)
        self.end(id, wrote=wrote)
        return id

    def end(self, task, reason=Reason.SUCCESS, wrote=(), **fields):
        worker, id = self.until(lambda: self.holder(task))
        for name in wrote:
            (AttemptFolder.of(self.paths, id).workspace / name).write_text("weights")
        worker.end(id, reason, **{"output_count": len(wrote), "kept_files": bool(wrote), **fields})
        self.settle()

    def holder(self, task):
        held = ((worker, attempt) for worker in self.workers.values() for attempt in worker.attempts.values())
        return next(((worker, attempt.id) for worker, attempt in held if attempt.task == task), None)

    def remove(self, *tasks, force=False):
        self.call(m.Remove(tasks, os.urandom(8).hex(), force))

    def show(self, task):
        return self.call(m.ShowTask(task))

    def status(self):
        return self.call(m.GetStatus())

    def states(self):
        return {task.id: str(task.reason or task.state) for task in self.call(m.ListTasks())}
