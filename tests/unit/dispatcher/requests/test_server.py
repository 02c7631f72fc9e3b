"""Every request has a handler and a caller, and a slow one holds up no other."""

import os
import subprocess
import sys
import threading

import pytest
from msgspec import msgpack

from task_agent.dispatcher.requests import administration, submitting, task_views, uploads
from task_agent.model.errors import TaskAgentError
from task_agent.model.logs import Cursor
from task_agent.model.task import InPlace, Snapshot
from task_agent.protocol import messages as m
from tests.unit.dispatcher.rig import spec

NOBODY = 65534
SEND = """
import os, sys, zmq
socket = zmq.Context().socket(zmq.DEALER)
if os.getuid() == 0:
    os.setgid(int(sys.argv[1]) - 1)
    os.setuid(int(sys.argv[1]))
socket.connect("ipc://control")
socket.send_multipart([b"2", b"id", bytes.fromhex(sys.argv[2])])
socket.recv_multipart()
"""


def test_every_request_has_a_handler(rig):
    assert rig.start().server.handlers.keys() == set(m.Request.__subclasses__())


def test_the_caller_is_the_sending_process_and_owns_its_tasks(drained):
    callers, submit = [], drained.server.handlers[m.Submit]
    drained.server.handlers[m.Submit] = lambda request, caller: callers.append(caller) or submit(request, caller)
    drained.paths.run.chmod(0o711)
    request = msgpack.encode(m.Submit("token", spec())).hex()
    with subprocess.Popen([sys.executable, "-Pc", SEND, str(NOBODY), request], cwd=drained.paths.run) as sender:
        try:
            drained.until(lambda: sender.poll() is not None)
        finally:
            sender.kill()
    uid, gid = (NOBODY, NOBODY - 1) if os.getuid() == 0 else (os.getuid(), os.getgid())
    assert callers == [(uid, gid, sender.pid)]
    assert drained.dispatcher.store.db.column("SELECT owner FROM tasks") == [uid]


def test_a_bug_in_a_handler_fails_only_its_request(rig):
    rig.start().server.handlers[m.ListCache] = lambda request, caller: 1 / 0
    with pytest.raises(TaskAgentError, match=r"ZeroDivisionError.*\nhint: this is a bug"):
        rig.call(m.ListCache())
    assert rig.status().problems == ()


WITH_SNAPSHOT = spec(code=Snapshot("store", "tree"))
SLOW_STEPS = {
    "reading a log": (task_views, "read_log", m.ReadLog("1", Cursor())),
    "following a log": (task_views, "read_log", m.ReadLog("1", Cursor(), follow=True, activity="other")),
    "parsing the configuration": (administration, "load_settings", m.Reload()),
    "measuring the cache": (administration, "usage", m.ListCache()),
    "pruning the cache": (administration, "prune", m.PruneCache(0)),
    "checking a task's paths": (submitting, "_check_readable", m.Submit("token", spec(code=InPlace("/")))),
    "checking the store": (uploads, "is_stored", m.Submit("token", WITH_SNAPSHOT, pack_sizes=(1,))),
    "storing a snapshot": (uploads, "receive_snapshot", m.Submit("token", WITH_SNAPSHOT)),
    "writing a chunk": (uploads, "TemporaryFile", m.UploadChunk("begun", m.PackChunk(0, 0, b"x"))),
}


@pytest.mark.parametrize("step", SLOW_STEPS)
def test_tasks_run_while_a_request_hangs(rig, monkeypatch, step):
    module, name, request = SLOW_STEPS[step]
    rig.start().run()
    with pytest.raises(TaskAgentError, match="needs the snapshot's packs"):
        rig.call(m.Submit("begun", WITH_SNAPSHOT, pack_sizes=(1,)))
    entered, released = threading.Event(), threading.Event()

    def hang(*args, **kwargs):
        entered.set()
        assert threading.current_thread() is not threading.main_thread()
        released.wait()
        raise OSError("it gave up")

    monkeypatch.setattr(module, name, hang)
    sent = rig.send(request)
    try:
        rig.until(entered.is_set)
        task = rig.run()
        assert (rig.states()[task], rig.has_reply(sent)) == ("success", False)
    finally:
        released.set()
    with pytest.raises(TaskAgentError, match="it gave up"):
        rig.reply(sent, request)


@pytest.mark.parametrize("request_", [m.WaitTasks(("1",)), m.Drain(True, wait=True)], ids=["wait", "drain"])
def test_a_request_that_waits_for_a_task_is_answered_at_its_end(rig, request_):
    task = rig.start().submit()
    sent = rig.send(request_)
    rig.settle()
    assert not rig.has_reply(sent)
    rig.end(task)
    rig.reply(sent, request_)


def test_followers_of_a_quiet_log_do_not_keep_each_other_busy(rig, monkeypatch):
    task, reads, read_log = rig.start().submit(), [], task_views.read_log
    monkeypatch.setattr(task_views, "read_log", lambda *args, **kwargs: reads.append(1) or read_log(*args, **kwargs))
    request = m.ReadLog(task, Cursor(), follow=True, quiet_s=60)
    for sent in [rig.send(request), rig.send(request)]:
        assert rig.reply(sent, request).data == b""
    assert len(reads) <= 2 * 12
