"""Notifying systemd. It hears from the supervisor only when the dispatcher has answered it."""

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


def start_notifying_systemd(paths: Paths) -> None:
    """Ping the dispatcher regularly, and report readiness and feed the watchdog after each answer.

    This runs on circus's loop, so systemd notices a hang of either process. Call it before starting any child, as it
    takes systemd's variables out of the environment.
    """
    address = os.environ.pop("NOTIFY_SOCKET")
    watchdog_ms = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1000

    def notify(reply: list[bytes]) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
            systemd.sendto(b"READY=1\nWATCHDOG=1", "\0" + address[1:] if address.startswith("@") else address)

    def ping() -> None:
        dispatcher.send_multipart([PROTOCOL, b"watchdog", msgspec.msgpack.encode(GetStatistics())])

    # Not a Client: that opens the pid file, and closing it again would release this process's lock on it.
    connection = new_socket(zmq.DEALER)
    connection.connect(endpoint(control_socket(paths)))
    dispatcher = ZMQStream(connection)
    dispatcher.on_recv(notify)
    ping()
    PeriodicCallback(ping, min(watchdog_ms / 4 or MAX_INTERVAL_MS, MAX_INTERVAL_MS)).start()
