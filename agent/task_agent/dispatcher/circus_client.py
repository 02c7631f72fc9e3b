"""Telling circus which processes to keep alive beside the dispatcher."""

import json
import logging
import signal
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import zmq

from task_agent.node.paths import Paths
from task_agent.protocol.sockets import circus_socket, endpoint, new_socket

Child = tuple[str, ...]  # its role, "worker" or "metrics", and its arguments
WATCHER_PREFIX = "child:"
log = logging.getLogger(__name__)


class CircusClient:
    """Its methods return at once. A thread retries each change, since circus refuses one while it is busy."""

    def __init__(self, paths: Paths) -> None:
        self._address = endpoint(circus_socket(paths))
        self._wanted: Sequence[Child] | None = None
        self._to_kill: deque[Child] = deque()
        self._changed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def set_children(self, children: Sequence[Child]) -> None:
        """Set the child processes to run, and stop any others."""
        if children != self._wanted:
            self._wanted = children
            self._changed.set()

    def kill(self, child: Child) -> None:
        """Send SIGKILL, which ends a stopped process too. circus then starts another."""
        self._to_kill.append(child)
        self._changed.set()

    def _run(self) -> None:
        self._changed.wait()
        while True:
            self._changed.clear()
            try:
                self._apply_changes()
            except (zmq.ZMQError, RuntimeError) as error:
                log.debug("circus: %s", error)
                self._changed.wait(0.05)
            else:
                self._changed.wait(30)

    def _apply_changes(self) -> None:
        while self._to_kill:
            self._request("signal", name=_watcher_name(self._to_kill.popleft()), signum=int(signal.SIGKILL))
        wanted = {_watcher_name(child): child for child in self._wanted or ()}
        statuses = self._request("status")["statuses"]
        for name, (role, *arguments) in wanted.items():
            if name not in statuses:
                self._request("add", name=name, cmd=role, args=arguments)
            if statuses.get(name, "stopped") == "stopped":
                self._request("start", name=name, match="simple", waiting=True)
        for name in statuses:
            if name.startswith(WATCHER_PREFIX) and name not in wanted:
                self._request("rm", name=name, waiting=True)

    def _request(self, command: str, **properties: object) -> dict[str, Any]:
        with new_socket(zmq.DEALER) as socket:
            socket.rcvtimeo = 10_000
            socket.connect(self._address)
            socket.send(json.dumps({"id": "1", "command": command, "properties": properties}).encode())
            reply: dict[str, Any] = json.loads(socket.recv())
        if reply["status"] == "error":
            raise RuntimeError(reply["reason"])
        return reply


def _watcher_name(child: Child) -> str:
    """Return a name in hex, since circus would confuse two names that differ only in case."""
    return WATCHER_PREFIX + " ".join(child).encode().hex()
