"""Readiness and the watchdog. systemd hears from the supervisor only when the dispatcher has answered it."""

import os
import socket
from contextlib import suppress

import msgspec
import zmq
from tornado.ioloop import PeriodicCallback
from zmq.eventloop.zmqstream import ZMQStream

from task_agent.node.paths import Paths
from task_agent.protocol.messages import PROTOCOL, GetStatistics
from task_agent.protocol.sockets import control_socket, endpoint, new_socket

MAX_INTERVAL_MS = 10_000


def inform_systemd(paths: Paths) -> None:
    """Runs on circus's loop, so that a hang of either process is noticed. Call it before starting any child."""
    address = os.environ.pop("NOTIFY_SOCKET")
    watchdog_ms = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1000

    def answered(reply: list[bytes]) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
            systemd.sendto(b"READY=1\nWATCHDOG=1", "\0" + address[1:] if address.startswith("@") else address)

    def ask() -> None:
        dispatcher.send_multipart([PROTOCOL, b"watchdog", msgspec.msgpack.encode(GetStatistics())])

    # Not a Client: that opens the pid file, and closing it again would release this process's lock on it.
    connection = new_socket(zmq.DEALER)
    connection.connect(endpoint(control_socket(paths)))
    dispatcher = ZMQStream(connection)
    dispatcher.on_recv(answered)
    ask()
    PeriodicCallback(ask, min(watchdog_ms / 4 or MAX_INTERVAL_MS, MAX_INTERVAL_MS)).start()
