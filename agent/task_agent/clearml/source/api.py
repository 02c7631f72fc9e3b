"""The client of a ClearML server's API. It retries only logins, since most calls are not safe to repeat blindly."""

import base64
import itertools
import json
import threading
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import msgspec
import requests
from urllib3.exceptions import ConnectTimeoutError

from task_agent import __version__
from task_agent.backoff import Backoff
from task_agent.clearml.config.server import Server
from task_agent.model.errors import TaskAgentError

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 30.0
RENEW_TOKEN_S = 3600.0  # an agent that has only a token needs a valid one to get the next
PAGE_SIZE = 500  # the server cuts longer lists without saying so
MAX_BACKOFF_S = 10.0
MAX_INTERNAL_ERRORS = 18  # in a row, which takes about a minute and a half: then it counts as permanent
STATUS_RACE, NAME_TAKEN = 121, 801  # result subcodes

Json = dict[str, Any]


class ServerError(TaskAgentError):
    """A call failed, and may or may not have had its effect. A later one may succeed."""


class NotSent(ServerError):
    """The call had no effect: there was no connection, or no login."""


class BadCredentials(NotSent):
    """The server refuses the keys or the token."""


class InternalError(ServerError):
    """The server answered 500: its storage has a passing fault, or it can never store this request."""


class Rejected(TaskAgentError):
    """The server understood the call and refused it, so repeating it will not help."""

    def __init__(self, message: str, status: int, subcode: int = 0) -> None:
        super().__init__(message)
        self.status, self.subcode = status, subcode


class _Meta(msgspec.Struct):
    result_subcode: int | None = None
    result_msg: str | None = None


class _Reply(msgspec.Struct):
    meta: _Meta
    data: Json = {}


def server_backoff(first_s: float = 0.1) -> Backoff:
    """Return the back-off for failed calls. Its jitter keeps many agents from returning to a server all at once."""
    return Backoff(first_s, MAX_BACKOFF_S, jitter=True)


class ClearmlApi:
    """A thread-safe client of one server. Calls raise ServerError or Rejected."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.token = server.token
        self._logged_in_at = -RENEW_TOKEN_S
        self._login_lock = threading.Lock()
        self._session = _new_session(server.api, server)

    @cached_property
    def workspace(self) -> str:
        """The id of the workspace ("company" in the API) that the credentials belong to."""
        return str(self.call("users.get_current_user")["user"]["company"]["id"])

    def call(self, endpoint: str, /, **request: Any) -> Json:
        return self._authorized(endpoint, msgspec.json.encode(request), "application/json")

    def add_events(self, events: Sequence[Json]) -> Json:
        lines = msgspec.json.Encoder().encode_lines(events)
        return self._authorized("events.add_batch", lines, "application/json-lines")

    def get_all(self, service: str, fields: Sequence[str], **query: Any) -> Iterator[Json]:
        """Yield these fields of every task or queue that matches the query, hidden ones included."""
        query |= {"only_fields": ["id", *fields], "search_hidden": True, "page_size": PAGE_SIZE}
        ids = query.pop("id", None)
        if ids is not None:  # never sent empty, which would mean "all"
            for start in range(0, len(ids), PAGE_SIZE):
                yield from self.call(f"{service}.get_all", id=ids[start : start + PAGE_SIZE], page=0, **query)[service]
            return
        for page in itertools.count():
            found = self.call(f"{service}.get_all", page=page, order_by=["id"], **query)[service]
            yield from found
            if len(found) < PAGE_SIZE:
                return

    def task(self, task: str, *fields: str) -> Json | None:
        """Return these fields of a task, or None if the server has no such task."""
        return next(self.get_all("tasks", fields, id=[task]), None)

    def download(self, url: str, max_bytes: int) -> bytes:
        """Download from the configured file server, whatever host the URL names: users often know it by another."""
        files, parts = self.server.files, urlsplit(url)
        if not {parts.scheme, urlsplit(files).scheme} <= {"http", "https"}:
            raise Rejected(f"{url} is not on the file server that api.files_server names", 404)
        url = url if url.startswith(f"{files}/") else f"{files}/{parts.path.lstrip('/')}"
        headers = {"Authorization": f"Bearer {self._login(refused=self.token)}"}
        timeout = (CONNECT_TIMEOUT_S, READ_TIMEOUT_S)
        try:
            with _new_session(url, self.server).get(url, headers=headers, stream=True, timeout=timeout) as reply:
                if reply.status_code in (403, 404):
                    raise Rejected(f"{url} answers {reply.status_code} {reply.reason}", reply.status_code)
                reply.raise_for_status()
                content = bytearray()
                for piece in reply.iter_content(1 << 20):
                    content += piece
                    if len(content) > max_bytes:
                        raise Rejected(f"{url} is larger than the limit of {max_bytes >> 20} MiB", 413)
                return bytes(content)
        except requests.RequestException as error:
            raise InternalError(f"cannot download {url}: {_cause(error)}") from error

    def _authorized(self, endpoint: str, body: bytes, content_type: str) -> Json:
        """Send a request with the token. If that is refused, log in and send it once more."""
        token = None
        for _ in range(2):
            token = self._login(refused=token)
            try:
                return self._send(endpoint, body, {"Authorization": f"Bearer {token}", "Content-Type": content_type})
            except Rejected as error:
                if error.status != 401:
                    raise
                refusal = error
        raise self._bad_credentials(refusal)

    def _login(self, refused: str | None) -> str:
        """Return a token, logging in first if the current one is old or is the `refused` one."""
        with self._login_lock:
            if self.token == refused or time.monotonic() - self._logged_in_at >= RENEW_TOKEN_S:
                pair = base64.b64encode(f"{self.server.access_key}:{self.server.secret_key}".encode()).decode()
                proof = f"Basic {pair}" if self.server.secret_key else f"Bearer {self.token}"
                try:
                    self.token = self._send("auth.login", b"", {"Authorization": proof})["token"]
                except Rejected as error:
                    raise self._bad_credentials(error) from error
                except ServerError as error:
                    raise NotSent(error.message, error.hint) from error
                self._logged_in_at = time.monotonic()
            return self.token

    def _bad_credentials(self, refusal: Rejected) -> BadCredentials:
        return BadCredentials(
            f"the ClearML server {self.server.api} refuses the credentials ({refusal.message})",
            "create new ones in its web UI, and put them in api.credentials of clearml.conf",
        )

    def _send(self, endpoint: str, body: bytes, headers: dict[str, str]) -> Json:
        url, timeout = f"{self.server.api}/{endpoint}", (CONNECT_TIMEOUT_S, READ_TIMEOUT_S)
        try:
            # A redirect would drop the body, and with it every filter and condition.
            response = self._session.request(
                self.server.method, url, data=body, headers=headers, timeout=timeout, allow_redirects=False
            )
        except OSError as error:  # requests' own errors, and a CA bundle that is missing
            is_tls = isinstance(error, requests.exceptions.SSLError)
            hint = "name its CA bundle in api.verify_certificate" if is_tls else "check api.api_server and the network"
            unconnected = isinstance(getattr(error.args[0], "reason", None), ConnectTimeoutError)  # or refused
            message = f"the ClearML server {self.server.api} cannot be reached: {_cause(error)}"
            raise (NotSent if unconnected else ServerError)(message, hint) from error
        status = response.status_code
        try:
            # Not msgspec's parser: it refuses NaN and Infinity, which the server repeats from any task that has them.
            reply = msgspec.convert(json.loads(response.content), _Reply)
        except ValueError:
            if status in (401, 413):
                raise Rejected(f"{endpoint}: {status} {response.reason}", status) from None
            target = f", to {response.headers['Location']}" if response.is_redirect else ""
            raise ServerError(
                f"{self.server.api} answers {status} {response.reason}{target}, not as a ClearML API server does",
                "if this lasts, check api.api_server: the API server usually has port 8008",
            ) from None
        if status == 200:
            return reply.data
        message, subcode = f"{endpoint}: {reply.meta.result_msg}", reply.meta.result_subcode or 0
        if status >= 500 or status == 429 or (status, subcode) == (400, STATUS_RACE):
            raise (InternalError if status == 500 else ServerError)(f"the ClearML server failed in {message}")
        raise Rejected(message, status, subcode)


def _new_session(url: str, server: Server) -> requests.Session:
    session = requests.Session()
    # This process's variables may be another command line's, and a ~/.netrc would replace the token.
    session.trust_env, session.verify = False, server.verify
    proxies = dict(server.proxies)
    no_proxy = proxies.pop("no", "")
    if proxies and not requests.utils.should_bypass_proxies(url, no_proxy):
        session.proxies = proxies
    session.headers["X-ClearML-Agent"] = f"task-agent-{__version__}"
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=256))
    return session


def _cause(error: BaseException) -> str:
    """Return the innermost cause, which requests wraps in several layers of exceptions."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error)
