"""The API server, through the official client's login and transports.

Its generated models are left out: they take a third of a second to import, and far longer to parse 200 pods.
"""

import json
import os
from collections.abc import Iterator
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


class Refused(BackendUnavailable):
    """The API server's answer was no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered: {message}")
        self.status = status

    @property
    def final(self) -> bool:
        return self.status in (400, 403, 404, 413, 422) and "exceeded quota" not in self.message


class Login(NamedTuple):
    configuration: Any
    connections: Any
    namespace: str


def path_of(namespace: str, kind: str) -> str:
    return f"/{'apis/batch' if kind == 'jobs' else 'api'}/v1/namespaces/{namespace}/{kind}"


class Api:
    def __init__(self, options: KubernetesOptions) -> None:
        self._options = options

    @cached_property
    def login(self) -> Login:
        try:
            import websocket
            from kubernetes import client, config
        except ImportError as error:
            raise BackendUnavailable(
                str(error), "install the agent with its extra: pip install '.[kubernetes]'"
            ) from None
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
        from kubernetes.client.rest import RESTClientObject

        return Login(configuration, RESTClientObject(configuration).pool_manager, namespace)

    def call(self, method: str, path: str, body: object = None, **query: str) -> bytes:
        with self._answer(method, path, body, query, _TIMEOUT_S) as response:
            data: bytes = response.read()
            return data

    def watch(self, path: str, **query: str) -> Iterator[bytes]:
        """The events, one a line, until the server ends the watch."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_S)}
        with self._answer("GET", path, None, query, _WATCH_S + _TIMEOUT_S) as response:
            yield from response

    def socket(self, path: str, **query: object) -> Any:
        configuration = self.login.configuration
        from kubernetes.stream.ws_client import create_websocket
        from websocket import WebSocketException

        url = f"ws{configuration.host.removeprefix('http').rstrip('/')}{path}?{urlencode(query, doseq=True)}"
        try:
            socket = create_websocket(configuration, url, self._authorization())
        except (OSError, WebSocketException) as error:
            raise BackendUnavailable(f"cannot reach the pod: {str(error).partition(' -+-+- ')[0]}") from error
        socket.settimeout(_EXEC_TIMEOUT_S)
        return socket

    def _authorization(self) -> dict[str, str]:
        """Asked for each time, which renews a token that has run out."""
        return {way["key"]: way["value"] for way in self.login.configuration.auth_settings().values() if way["value"]}

    @contextmanager
    def _answer(self, method: str, path: str, body: object, query: dict[str, str], timeout_s: float) -> Iterator[Any]:
        from urllib3 import Timeout
        from urllib3.exceptions import HTTPError

        login = self.login
        try:
            response = login.connections.request(
                method,
                f"{login.configuration.host.rstrip('/')}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body, default=str),
                headers={"content-type": "application/json", "user-agent": "task-agent", **self._authorization()},
                timeout=Timeout(connect=10, read=timeout_s),
                preload_content=False,
            )
            with response:
                if response.status == 401:
                    self.__dict__.pop("login", None)  # the file may hold a new one by the next call
                if response.status >= 300:
                    message = response.read().decode(errors="replace")
                    with suppress(ValueError, KeyError, TypeError):
                        message = json.loads(message)["message"]
                    raise Refused(response.status, message[:1000])
                yield response
        except (HTTPError, OSError) as error:
            raise BackendUnavailable(f"Kubernetes at {login.configuration.host} does not answer: {error}") from error
