"""Real git servers: git-http-backend behind a password, over HTTP and HTTPS, and sshd."""

import base64
import getpass
import json
import os
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from task_agent.backend.setup import Setup
from task_agent.code.credentials import git_environment
from task_agent.code.repository import checkout_task_repository
from task_agent.model.git_settings import GitSettings
from task_agent.model.task import Repository
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths
from tests.support.rigs import needs
from tests.support.waiting import wait_for

USER, PASSWORD = "ada", "CANARY123456"
_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "HOME": "/nonexistent",
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.test" for who in ("AUTHOR", "COMMITTER")},
}


class Repo:
    """A user's repository. The servers serve its `.git` as it is."""

    def __init__(self, path, files=None, init=("-b", "main")):
        self.path = Path(path)
        if files is not None:
            self.path.mkdir(parents=True)
            self.git("init", *init)
            self.commit(files)

    def raw(self, *args):
        command = ["git", "-c", "protocol.file.allow=always", *map(str, args)]
        result = subprocess.run(command, cwd=self.path, env=_ENVIRONMENT, capture_output=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def git(self, *args):
        return self.raw(*args).decode().strip()

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(text.encode() if isinstance(text, str) else text)

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=change")
        return self.head

    def add_submodule(self, path, other, url):
        self.git("submodule", "add", other.path, path)
        self.git("config", "--file=.gitmodules", f"submodule.{path}.url", url)
        return self.commit({})

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")


class HttpServer(ThreadingHTTPServer):
    """Serves the repositories below `root`. Those with "public" in their path need no login.

    The LFS endpoints are a stand-in that serves a repository's own `.git/lfs`.
    """

    def __init__(self, root, host="127.0.0.1", port=0, certificate=None):
        super().__init__((host, port), _Handler)
        self.root = root
        self.url = f"{'https' if certificate else 'http'}://{host}:{self.server_port}".removesuffix(":443")
        self.accepted = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        self.requests = []  # (path, Authorization header, body)
        self.errors = []  # statuses with which to answer the next requests
        self.redirect_to = None
        self.open = threading.Event()  # while it is clear, requests hang
        self.open.set()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @property
    def fetches(self):
        return sum(b"command=fetch" in body for _, _, body in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, login = self.server, self.headers["Authorization"]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        server.requests.append((self.path, login, body))
        path, _, query = unquote(self.path).partition("?")
        server.open.wait()
        if server.errors:
            return self.reply(server.errors.pop(0))
        if server.redirect_to:
            return self.reply(302, {"Location": server.redirect_to + self.path})
        if "public" not in path and login != server.accepted:
            return self.reply(401, {"WWW-Authenticate": 'Basic realm="git"'})
        if "/info/lfs/" in path:
            return self.large_files(*path.split("/info/lfs/"), body)
        env = {
            **_ENVIRONMENT,
            "GIT_PROJECT_ROOT": str(server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.reply(int(headers.pop("Status", "200")[:3]), headers, content)

    do_POST = do_GET

    def large_files(self, repository, rest, body):
        if rest != "objects/batch":
            return self.reply(200, {}, next(self.server.root.glob(f"**/lfs/objects/*/*/{rest}")).read_bytes())
        objects = json.loads(body)["objects"]
        for wanted in objects:
            if any(self.server.root.glob(f"**/lfs/objects/*/*/{wanted['oid']}")):
                wanted["actions"] = {"download": {"href": f"{self.server.url}{repository}/info/lfs/{wanted['oid']}"}}
            else:
                wanted["error"] = {"code": 404, "message": "Object does not exist on the server"}
        self.reply(200, {"Content-Type": "application/vnd.git-lfs+json"}, json.dumps({"objects": objects}).encode())

    def reply(self, status, headers=None, content=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


def make_certificate(folder):
    """One file with the key and a self-signed certificate for 127.0.0.1 and 127.0.0.2."""
    needs("openssl")
    path = folder / "server.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1,IP:127.0.0.2"
    subprocess.run([*request.split(), names, "-keyout", path, "-out", path], check=True, capture_output=True)
    return path


def make_key(path):
    path.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


class SshServer:
    """Lets the current user in with `key`, and serves the repositories below `root`, as a git host would."""

    user = getpass.getuser()

    def __init__(self, root, folder, ports):
        needs("sshd", "ssh-keygen")
        self.folder, self.ports = folder, ports
        folder.mkdir()
        self.key = make_key(folder / "key")
        (folder / "serve").write_text(
            f'eval "set -- $SSH_ORIGINAL_COMMAND"; test "$1" = git-upload-pack && exec git upload-pack "{root}/$2"'
        )
        settings = [f"ListenAddress 127.0.0.1:{port}" for port in ports]
        settings += [f"HostKey {folder}/host", f"AuthorizedKeysFile {self.key}.pub", f"ForceCommand . {folder}/serve"]
        settings += ["StrictModes no", "UsePAM no", "PidFile none", "AcceptEnv GIT_PROTOCOL", f"SetEnv HOME={folder}"]
        settings += ["KexAlgorithms curve25519-sha256", "PasswordAuthentication no", "KbdInteractiveAuthentication no"]
        (folder / "config").write_text("\n".join(settings))
        os.makedirs("/run/sshd", exist_ok=True)
        self.start()

    def start(self):
        """With a new host key."""
        make_key(self.folder / "host")
        self.process = subprocess.Popen(
            ["/usr/sbin/sshd", "-D", "-E", self.folder / "log", "-f", self.folder / "config"]
        )
        wait_for(self._listening, "sshd")

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def _listening(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[0])) == 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


class Checkouts:
    """Checks tasks out as a worker does, on a machine whose user has no git settings yet."""

    def __init__(self, root):
        self.paths = Paths(root / "config", root / "state", root / "cache")
        self.paths.create()
        self.home = root / "home"
        self.home.mkdir()
        self.environment = {"HOME": str(self.home), "XDG_CONFIG_HOME": str(self.home), "SSH_AUTH_SOCK": ""}
        self.environment |= {"GIT_SSH_COMMAND": "", "GIT_ASKPASS": "", "no_proxy": "*", "NO_PROXY": "*"}

    def new_setup(self, settings):
        folder = AttemptFolder.of(self.paths, f"{os.urandom(4).hex()}.1")
        folder.create()
        self.setup = setup = Setup(self.paths, folder, self.environment)
        setup.environment.update(git_environment(settings, setup))
        return setup

    def __call__(self, url, settings=None, **fields):
        setup = self.new_setup(settings := settings or GitSettings())
        checkout_task_repository(Repository(str(url), **fields), setup.folder.code, settings, setup)
        return Repo(setup.folder.code)

    @property
    def log(self):
        """The last one's, before any masking."""
        return (self.setup.folder.path / "setup.log").read_text()
