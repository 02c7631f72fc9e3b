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


class CircusControl:
    """Works on a thread of its own, as circus refuses every change while it is busy with another."""

    def __init__(self, paths: Paths) -> None:
        self._address = endpoint(circus_socket(paths))
        self._wanted: Sequence[Child] | None = None
        self._doomed: deque[Child] = deque()
        self._changed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def keep(self, children: Sequence[Child]) -> None:
        """Sets the child processes to run, and stops any others."""
        if children != self._wanted:
            self._wanted = children
            self._changed.set()

    def kill(self, child: Child) -> None:
        """Sends SIGKILL, which ends a stopped process too. circus then starts another."""
        self._doomed.append(child)
        self._changed.set()

    def _run(self) -> None:
        self._changed.wait()
        while True:
            self._changed.clear()
            try:
                self._reconcile()
            except (zmq.ZMQError, RuntimeError) as error:
                log.debug("circus: %s", error)
                self._changed.wait(0.05)
            else:
                self._changed.wait(30)

    def _reconcile(self) -> None:
        while self._doomed:
            self._ask("signal", name=_watcher_name(self._doomed.popleft()), signum=int(signal.SIGKILL))
        wanted = {_watcher_name(child): child for child in self._wanted or ()}
        statuses = self._ask("status")["statuses"]
        for name, (role, *arguments) in wanted.items():
            if name not in statuses:
                self._ask("add", name=name, cmd=role, args=arguments)
            if statuses.get(name, "stopped") == "stopped":
                self._ask("start", name=name, match="simple", waiting=True)
        for name in statuses:
            if name.startswith(WATCHER_PREFIX) and name not in wanted:
                self._ask("rm", name=name, waiting=True)

    def _ask(self, command: str, **properties: Any) -> Any:
        with new_socket(zmq.DEALER) as socket:
            socket.rcvtimeo = 10_000
            socket.connect(self._address)
            socket.send(json.dumps({"id": "1", "command": command, "properties": properties}).encode())
            reply = json.loads(socket.recv())
        if reply["status"] == "error":
            raise RuntimeError(reply["reason"])
        return reply


def _watcher_name(child: Child) -> str:
    """circus folds case, and would take two names that differ only in it for one."""
    return WATCHER_PREFIX + " ".join(child).encode().hex()
