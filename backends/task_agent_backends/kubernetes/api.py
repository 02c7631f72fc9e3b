"""Calls to the API server, through the official client's login and transports.

The client is an extra, and so is imported only on use. Its generated models are left out: they take a third of a second
to import, and far longer to parse 200 pods.
"""

import json
import os
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from task_agent.backend import BackendUnavailable
from task_agent_backends.kubernetes.options import KubernetesOptions

_TIMEOUT_S = 30
_EXEC_TIMEOUT_S = 300
_WATCH_S = 300
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", b"\1", b"\2", b"\3"
_MAX_ERROR_BYTES = 4 << 20


class ApiError(BackendUnavailable):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered: {message}")
        self.status = status

    @property
    def final(self) -> bool:
        """Whether the same request would fail again."""
        return self.status in (400, 403, 404, 413, 422) and "exceeded quota" not in self.message


class _Login(NamedTuple):
    configuration: Any
    connections: Any
    namespace: str


def api_path(namespace: str, kind: str) -> str:
    return f"/{'apis/batch' if kind == 'jobs' else 'api'}/v1/namespaces/{namespace}/{kind}"


class ApiClient:
    def __init__(self, options: KubernetesOptions) -> None:
        self._options = options
        # For `exec`. They are separate, so that no signal waits behind a large checkpoint.
        self.transfers, self.short_calls = ThreadPoolExecutor(4), ThreadPoolExecutor(4)

    @cached_property
    def login(self) -> _Login:
        try:
            import websocket
            from kubernetes import client, config
            from kubernetes.client.rest import RESTClientObject
        except ImportError as error:
            hint = "install the agent with its extra: pip install '.[kubernetes]'"
            raise BackendUnavailable(str(error), hint) from None
        websocket.setdefaulttimeout(_TIMEOUT_S)  # the client offers no other way to bound a handshake
        configuration = client.Configuration()
        configuration.retries = False
        configuration.connection_pool_maxsize = 16
        named = self._options.kubeconfig or os.environ.get("KUBECONFIG")
        file, context = os.path.expanduser(named or "~/.kube/config"), self._options.context or None
        try:
            if not named and not os.path.exists(file) and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
                namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(file, context, configuration, persist_config=False)
                contexts, current = config.list_kube_config_contexts(file)
                chosen = next((found for found in contexts if found["name"] == context), current)
                namespace = chosen["context"].get("namespace", "default")
        except Exception as error:  # the client lets those of YAML, base64 and login plugins through
            hint = "set kubernetes.kubeconfig and kubernetes.context, or run the agent in the cluster"
            reason = str(error).partition("\n")[0]  # the rest may quote a line that holds a token
            raise BackendUnavailable(f"cannot log in to Kubernetes with {file}: {reason}", hint) from None
        return _Login(configuration, RESTClientObject(configuration).pool_manager, namespace)

    def call(self, method: str, path: str, body: object = None, **query: str) -> bytes:
        with self._request(method, path, body, query, _TIMEOUT_S) as response:
            data: bytes = response.read()
            return data

    def watch(self, path: str, **query: str) -> Iterator[bytes]:
        """Yield the events of a watch, one a line, until the server ends the watch."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_S)}
        with self._request("GET", path, None, query, _WATCH_S + _TIMEOUT_S) as response:
            yield from response

    def exec(self, namespace: str, pod: str, container: str, *command: object) -> "ExecSession":
        configuration = self.login.configuration
        from kubernetes.stream.ws_client import create_websocket

        query = {"container": container, "command": command, "stdin": "true", "stdout": "true", "stderr": "true"}
        url = self._url(f"{api_path(namespace, 'pods')}/{pod}/exec", query).replace("http", "ws", 1)
        with _translating_errors():
            socket = create_websocket(configuration, url, self._authorization())
        socket.settimeout(_EXEC_TIMEOUT_S)
        return ExecSession(socket)

    def _url(self, path: str, query: dict[str, Any]) -> str:
        return f"{self.login.configuration.host.rstrip('/')}{path}?{urlencode(query, doseq=True)}"

    def _authorization(self) -> dict[str, str]:
        """Return the login's headers. Asking the client each time makes it renew a token that has expired."""
        return {way["key"]: way["value"] for way in self.login.configuration.auth_settings().values() if way["value"]}

    @contextmanager
    def _request(self, method: str, path: str, body: object, query: dict[str, str], timeout_s: float) -> Iterator[Any]:
        login = self.login
        from urllib3 import Timeout
        from urllib3.exceptions import HTTPError

        try:
            with login.connections.request(
                method,
                self._url(path, query),
                body=None if body is None else json.dumps(body, default=str),
                headers={"content-type": "application/json", "user-agent": "task-agent", **self._authorization()},
                timeout=Timeout(connect=10, read=timeout_s),
                preload_content=False,
            ) as response:
                if response.status == 401:
                    self.__dict__.pop("login", None)  # the file may hold a new one by the next call
                if response.status >= 300:
                    message = response.read().decode(errors="replace")
                    with suppress(ValueError, KeyError, TypeError):
                        message = json.loads(message)["message"]
                    raise ApiError(response.status, message[:1000])
                yield response
        except (HTTPError, OSError) as error:
            raise BackendUnavailable(f"Kubernetes at {login.configuration.host} does not answer: {error}") from error


class ExecSession:
    """A command in a container. A broken connection raises BackendUnavailable, so it never passes for the end."""

    def __init__(self, socket: Any) -> None:
        self.socket = socket
        self.stderr = b""
        self.code: int | None = None

    def send(self, data: bytes) -> None:
        with _translating_errors():
            self.socket.send_binary(_STDIN + data)

    def receive(self) -> bytes:
        """Return the output in the next frame, which may be empty. A non-blocking socket may raise BlockingIOError."""
        with _translating_errors():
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
        """Return some output, whatever `size` is, or b"" once the command has ended."""
        while self.code is None:
            if data := self.receive():
                return data
        return b""

    def read_line(self) -> bytes:
        """Return the output up to a newline. The command must wait after printing that line."""
        line = b""
        for data in iter(self.read, b""):
            line += data
            if line.endswith(b"\n"):
                break
        return line

    def error_output(self) -> str | None:
        """Wait for the command to end. If it failed, return the end of its stderr."""
        while self.read():
            pass
        return (self.stderr.decode(errors="replace").strip()[-1000:] or f"exit code {self.code}") if self.code else None

    def close(self) -> None:
        self.socket.shutdown()


@contextmanager
def _translating_errors() -> Iterator[None]:
    from websocket import WebSocketException

    try:
        yield
    except (ssl.SSLWantReadError, BlockingIOError):
        raise BlockingIOError from None
    except (OSError, WebSocketException) as error:
        reason = str(error).partition(" -+-+- ")[0]  # a refused handshake's headers follow
        raise BackendUnavailable(f"cannot reach the pod: {reason}") from error
