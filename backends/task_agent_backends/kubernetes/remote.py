"""The functions of pod.sh, called in one of a pod's containers."""

import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from task_agent.backend import BackendUnavailable, PrepareFailed
from task_agent_backends.kubernetes.api import Api, path_of
from task_agent_backends.kubernetes.manifests import POD_SCRIPT

_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", b"\1", b"\2", b"\3"
_MAX_ERROR_BYTES = 4 << 20


class Call:
    """A broken connection raises BackendUnavailable, and so is never taken for the end of the output."""

    def __init__(self, api: Api, namespace: str, pod: str, container: str, *arguments: object) -> None:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), "true")
        command = ["sh", POD_SCRIPT, *arguments]
        self.socket = api.socket(
            f"{path_of(namespace, 'pods')}/{pod}/exec", container=container, command=command, **streams
        )
        self.stderr = b""
        self.code: int | None = None

    def send(self, data: bytes) -> None:
        with _connection():
            self.socket.send_binary(_STDIN + data)

    def receive(self) -> bytes:
        """The output in the next frame, which may be none. A socket that does not wait raises BlockingIOError."""
        with _connection():
            _, data = self.socket.recv_data()
        if not self.socket.connected:
            raise BackendUnavailable("the connection to the pod was closed")
        channel, data = data[:1], data[1:]
        if channel == _STDERR:
            self.stderr = (self.stderr + data)[:_MAX_ERROR_BYTES]
        elif channel == _STATUS and data:
            status = json.loads(data)
            if status["status"] != "Success" and status.get("reason") != "NonZeroExitCode":
                raise BackendUnavailable(f"cannot run a command in the pod: {status.get('message')}")
            self.code = 0 if status["status"] == "Success" else int(status["details"]["causes"][0]["message"])
        return bytes(data) if channel == _STDOUT else b""

    def read(self, size: int = -1) -> bytes:
        """Some output, whatever `size` is; none once the command has ended."""
        while self.code is None:
            if data := self.receive():
                return data
        return b""

    def read_line(self) -> bytes:
        """For a command that prints one line and then waits."""
        line = b""
        while not line.endswith(b"\n") and (data := self.read()):
            line += data
        return line

    def finish(self, what: str) -> None:
        while self.read():
            pass
        if self.code:
            raise PrepareFailed(f"{what}: {self.stderr.decode(errors='replace').strip()[-1000:] or self.code}")

    def close(self) -> None:
        self.socket.shutdown()


@contextmanager
def _connection() -> Iterator[None]:
    from websocket import WebSocketException

    try:
        yield
    except ssl.SSLWantReadError:
        raise BlockingIOError from None
    except BlockingIOError:
        raise
    except (OSError, WebSocketException) as error:
        raise BackendUnavailable(f"the connection to the pod broke: {error}") from error
