"""A worker's process, and its connection to the dispatcher."""

import fcntl
import logging
import os
import sysconfig
from contextlib import suppress
from functools import partial

import msgspec
import zmq

from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop
from task_agent.protocol.messages import PROTOCOL, Assign, Report
from task_agent.protocol.sockets import endpoint, new_socket, workers_socket
from task_agent.worker.core import Worker
from task_agent.worker.limits import raise_file_limit

log = logging.getLogger(__name__)


def run_worker(paths: Paths, name: str) -> None:
    """Run the worker of this name until the process is killed."""
    with (paths.internal / f"worker {name}.lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # two workers of one name would launch each attempt twice
        sysconfig.get_config_vars()  # before Python 3.12, a second thread could see them half loaded
        raise_file_limit()
        loop, socket = Loop(), _connect(paths, name)
        worker = Worker(paths, loop, Clock(), partial(_send, socket), restart=partial(os._exit, 1))
        loop.on_message(socket, partial(_receive, worker))
        while True:
            loop.turn(60)


def _connect(paths: Paths, name: str) -> zmq.Socket[bytes]:
    socket = new_socket(zmq.DEALER)
    socket.identity = name.encode()
    socket.probe_router = True  # greets each new dispatcher, which then compares its state with ours
    socket.immediate = True  # what cannot be sent now is dropped, not sent stale
    socket.connect(endpoint(workers_socket(paths)))
    return socket


def _send(socket: zmq.Socket[bytes], report: Report) -> None:
    with suppress(zmq.Again):
        socket.send_multipart([PROTOCOL, msgspec.msgpack.encode(report)], zmq.NOBLOCK)


def _receive(worker: Worker, frames: list[bytes]) -> None:
    if frames[0] == PROTOCOL:
        worker.receive(msgspec.msgpack.decode(frames[1], type=Assign))
    else:
        log.error("the dispatcher is of another version; restart the daemon")
