"""A stand-in for a ClearML server: the HTTP envelope, logins, the file server, and faults on demand."""

import base64
import email
import json
import random
import re
import socket
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from tests.rigs.clearml_endpoints import OWNER, Endpoints, Refusal

KEY, SECRET = "STANDINACCESSKEY", "stand-in-secret-0123456789"
MALFORMED = "The browser (or proxy) sent a request that this server could not understand."
CHAOS = ("reset", "drop", "hang", "expire", 500, 502, 503)


@dataclass
class Fault:
    """What happens to a request.

    reset: the connection closes, and nothing is done. drop: it is done, and the reply is lost. hang: it is done and
    answered only after `release`. late: the connection closes, and it is done after `release`. expire: every token
    expires first. A number: that HTTP status from a proxy, and nothing is done. A Refusal: the server's own error.
    A function: it is called with the request once that is done, before the reply.
    """

    action: object
    endpoint: str | None = None
    times: float = 1
    hold_s: float | None = None  # ends a hang by itself
    hits: int = 0

    def __post_init__(self):
        self.released = threading.Event()

    def release(self):
        self.times = 0
        self.released.set()


class Port:
    """A listening socket that can refuse connections for a while."""

    def __init__(self, address, serve):
        self.serve, self.connections = serve, set()
        with socket.socket() as chooser:
            self.socket = socket.socket()
            for each in (chooser, self.socket):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            chooser.bind((address, 0))
            self.socket.bind(chooser.getsockname())  # only a port bound by number is kept over a shutdown
        self.open()

    def open(self):
        self.socket.listen(256)
        self.acceptor = threading.Thread(target=self._accept, daemon=True)
        self.acceptor.start()

    def shut(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.acceptor.join()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while connection := self.socket.accept()[0]:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections.add(connection)
                threading.Thread(target=self._run, args=[connection], daemon=True).start()

    def _run(self, connection):
        with connection, suppress(OSError):
            self.serve(connection)
        self.connections.discard(connection)


class StandIn:
    """Listens in the network namespace of the thread that makes it. `tls` is a server-side SSLContext."""

    def __init__(self, address="127.0.0.1", tls=None):
        self.state, self.files, self.tokens = Endpoints(), {}, {}
        self.requests = Counter()  # by endpoint; `call` is not counted
        self.max_request_bytes = None  # as a proxy in front may have
        self._faults, self._chaos, self._lock = [], None, threading.RLock()

        def serving(handler):
            def serve(connection):
                if not tls:
                    return handler(connection, ("", 0), self)
                with tls.wrap_socket(connection.dup(), server_side=True) as secured:
                    handler(secured, ("", 0), self)

            return serve

        self._ports = [Port(address, serving(handler)) for handler in (ApiHandler, FileHandler)]
        scheme = "https" if tls else "http"
        self.api_url, self.files_url = (f"{scheme}://{address}:{p.socket.getsockname()[1]}" for p in self._ports)

    def close(self):
        self.calm()
        for port in self._ports:
            port.shut()
            port.socket.close()

    def call(self, endpoint, /, **request):
        """A user's call, which no fault touches."""
        with self._lock:
            return json.loads(json.dumps(self._dispatch(endpoint, json.loads(json.dumps(request)))))

    def fault(self, action, endpoint=None, times=1):
        """For the next `times` requests to `endpoint` ("files" is the file server), or to any."""
        self._faults.append(fault := Fault(action, endpoint, times))
        return fault

    def chaos(self, seed, rate, actions=CHAOS, hang_s=1.0):
        """Until `calm`, this share of all requests meets a fault."""
        self._chaos = random.Random(seed), rate, actions, hang_s

    def calm(self):
        self._chaos = None
        for fault in self._faults:
            fault.release()

    @contextmanager
    def outage(self):
        """Open connections break, and new ones are refused."""
        for port in self._ports:
            port.shut()
        try:
            yield
        finally:
            for port in self._ports:
                port.open()

    def expire_tokens(self):
        self.tokens.clear()

    def next_fault(self, endpoint):
        with self._lock:
            self.requests[endpoint] += 1
            for fault in self._faults:
                if fault.hits < fault.times and fault.endpoint in (None, endpoint):
                    fault.hits += 1
                    return fault
            if chaos := self._chaos:
                dice, rate, actions, hang_s = chaos
                if dice.random() < rate:
                    return Fault(dice.choice(actions), hold_s=dice.uniform(0, hang_s))
            return Fault(None)

    def authorize(self, header):
        scheme, _, value = (header or "").partition(" ")
        if not header:
            raise Refusal(401, 20, "Unauthorized (missing credentials)")
        if scheme not in ("Basic", "Bearer"):
            raise Refusal(401, 10, "Unauthorized (bad authentication header type)")
        if scheme == "Basic" and base64.b64decode(value).decode() != f"{KEY}:{SECRET}":
            raise Refusal(401, 22, "Unauthorized (invalid credentials) (failed to locate provided credentials)")
        if scheme == "Bearer" and self.tokens.get(value, 0) < time.time():
            raise Refusal(401, 30, "Invalid token (invalid jwt token): reason=Signature has expired")

    def _login(self, expiration_sec=None, **_):
        issued = int(time.time())
        claims = {"iat": issued, "exp": issued + (expiration_sec or 30 * 86400), "session_id": uuid.uuid4().hex}
        claims |= {"api_version": "2.34", "server_version": "2.3.0", "feature_set": "basic", "identity": OWNER}
        parts = (json.dumps({"alg": "HS256", "typ": "JWT"}), json.dumps(claims), uuid.uuid4().hex)
        token = ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)
        self.tokens[token] = claims["exp"]
        return {"token": token}

    def _dispatch(self, endpoint, request):
        method = self._login if endpoint == "auth.login" else getattr(self.state, endpoint.replace(".", "_"), None)
        if not method:
            raise Refusal(404, 0, f"Unable to find endpoint for name {endpoint} and version 2.34")
        try:
            return method(**{key: value for key, value in request.items() if value is not None})
        except TypeError as error:
            if "required positional argument" not in str(error):
                raise
            raise Refusal(400, 12, f"Validation error (field is required!): {error}") from None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *_):
        pass

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            raise ConnectionResetError
        fault = self.server.next_fault(self.endpoint())
        if fault.action in ("reset", "late"):
            self.connection.shutdown(socket.SHUT_RDWR)
        if fault.action in ("hang", "late"):
            fault.released.wait(fault.hold_s)
        if fault.action == "expire":
            self.server.expire_tokens()
        if fault.action == "reset":
            raise ConnectionResetError
        if isinstance(fault.action, int):
            status, body = fault.action, b"<html>the proxy has a problem</html>"
        elif length > (self.server.max_request_bytes or length):
            status, body = 413, b"<html>Request Entity Too Large</html>"
        else:
            status, body = self.answer(fault)
        if fault.action in ("drop", "late"):
            raise ConnectionResetError
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if "X-ClearML-Client" in self.headers:  # the SDK's forks would share an open connection, and mix up replies
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = serve


class ApiHandler(Handler):
    def endpoint(self):
        """It also answers as a proxy, for any host."""
        return re.sub(r"^(http://[^/]+)?/+(v\d+\.\d+/)?|\?.*", "", self.path)

    def answer(self, fault):
        if self.headers.get("Content-Encoding"):
            return 415, b"Content encoding is not supported"
        meta = {"id": uuid.uuid4().hex, "endpoint": {"name": self.endpoint(), "requested_version": "2.34"}}
        meta |= {"trx": meta["id"], "result_code": 200, "result_subcode": 0, "result_msg": "OK", "error_stack": None}
        meta["endpoint"]["actual_version"], data = "1.0", {}
        try:
            if isinstance(fault.action, Refusal):
                raise fault.action
            request = self.parse()
            if self.endpoint() != "debug.ping":
                self.server.authorize(self.headers.get("Authorization"))
            data = self.server.call(self.endpoint(), **request)
            if callable(fault.action):
                fault.action(request)
        except Refusal as refusal:
            meta |= {"result_code": refusal.code, "result_subcode": refusal.subcode, "result_msg": refusal.message}
        return meta["result_code"], json.dumps({"meta": meta, "data": data}).encode()

    def parse(self):
        is_batch = self.endpoint() == "events.add_batch"
        as_lines = is_batch and self.headers.get("Content-Type") == "application/json-lines"
        try:
            items = [json.loads(text) for text in (self.body.splitlines() if as_lines else [self.body or "{}"])]
            json.dumps(items, ensure_ascii=False).encode()  # a lone surrogate fails the request
        except ValueError:
            raise Refusal(400, 0, MALFORMED) from None
        if not all(isinstance(item, dict) for item in items):
            raise Refusal(500, 0, "Data should be a dict")
        if len(self.body) > 16 << 20 and not is_batch:
            raise Refusal(500, 0, "'update' command document too large")
        return {"lines": items} if is_batch else items[0]


class FileHandler(Handler):
    def endpoint(self):
        return "files"

    def answer(self, fault):
        try:
            self.server.authorize(self.headers.get("Authorization"))
        except Refusal:
            return 401, b"<html>Unauthorized</html>"
        files, path = self.server.files, unquote(self.path).lstrip("/")
        if self.command == "POST":
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + self.body)
            parts = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
            files.update({name.lstrip("/"): part.get_payload(decode=True) for name, part in parts.items()})
            return 200, json.dumps(list(parts)).encode()
        if path not in files:
            return 404, b"<html>Not Found</html>"
        if self.command == "DELETE":
            del files[path]
            return 200, path.encode()
        return 200, files[path]
