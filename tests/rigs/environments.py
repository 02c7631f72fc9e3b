"""Environments built as a worker builds them, with real installers and packages that are made on the spot."""

import http.server
import io
import json
import os
import ssl
import subprocess
import sys
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path

import msgspec

from task_agent import envs
from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.model.attempt import Gpu
from task_agent.model.logs import Part
from task_agent.model.package_settings import PackageSettings
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Command, Requirements, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import remove_tree
from task_agent.node.paths import Paths
from tests.support import wheels
from tests.support.rigs import conda_tools

# A build backend that needs no index. BUILD.py runs at build time, and what it leaves in `text` is the module.
_BACKEND = f"""{Path(wheels.__file__).read_text()}
import os, pathlib
_build = build_wheel

def build_wheel(folder, config_settings=None, metadata_directory=None, editable=False):
    scope = dict(os=os)
    exec(pathlib.Path("BUILD.py").read_text(), scope)
    name = scope["name"]
    files = {{name + ".pth": os.path.abspath("src")}} if editable else {{name + ".py": scope["text"]}}
    return _build(pathlib.Path(folder), name, files=files, requires=scope["requires"]).name

def build_editable(folder, config_settings=None, metadata_directory=None):
    return build_wheel(folder, editable=True)
"""
BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def project_files(name, text="VERSION = '1.0'", requires=(), at_build=""):
    return {
        "pyproject.toml": f"{BUILD_SYSTEM}# {requires}\n",
        "backend.py": _BACKEND,
        "BUILD.py": f"name, text, requires = {(name, text, requires)!r}\n{at_build}\n",
        f"src/{name}.py": text,
    }


def build_sdist(folder, name, **options):
    with tarfile.open(folder / f"{name}-1.0.tar.gz", "w:gz") as archive:
        for path, text in project_files(name, **options).items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)


def user_environment(folder, *wheel_files):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = [envs.uv_path(), "pip", "install", "-q", "--no-cache", "--no-index", "--no-deps", "-p", folder]
    subprocess.run([*install, *wheel_files], check=True)
    return folder / "bin/python"


@contextmanager
def serve(folder, certificate=None):
    """A web server on loopback. Yields its address and the paths that it was asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            asked.append(self.path)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


class Machine:
    """Packages come from `wheels` alone, unless a test changes `variables`."""

    def __init__(self, root):
        self.root, self.wheels, self.jobs = root, root / "wheels", 0
        self.paths = Paths(root / "config", root / "state", root / "cache")
        self.paths.create()
        self.wheels.mkdir()
        self.variables = {"PATH": "/usr/bin:/bin", "HOME": str(root), "UV_PYTHON_DOWNLOADS": "never"}
        self.variables.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(self.wheels))

    def wheel(self, *args, **options):
        return wheels.build_wheel(self.wheels, *args, **options)

    def offer_python_37(self):
        """Let uv download it. A list of downloads and an archive of our own stand in for the public ones."""
        prefix, archive = conda_tools("python3.7", "python=3.7"), self.root / "python.tar"
        version = subprocess.check_output([prefix / "bin/python", "-V"], text=True).split()[1]
        libraries = [path.relative_to(prefix) for path in prefix.glob("lib/lib[zf]*")]
        options = ["--exclude=__pycache__", "--exclude=site-packages/*", "--transform=s,^,python/,S"]
        parts = ["bin/python3.7", "bin/python3", "lib/python3.7", *libraries]
        subprocess.run(["tar", "cf", archive, "-C", prefix, *options, *parts], check=True)
        major, minor, patch = map(int, version.split("."))
        download = {"name": "cpython", "arch": {"family": os.uname().machine}, "os": "linux", "libc": "gnu"}
        download |= {"major": major, "minor": minor, "patch": patch, "url": archive.as_uri()}
        (self.root / "downloads.json").write_text(json.dumps({"only": download}))
        del self.variables["UV_PYTHON_DOWNLOADS"]
        self.variables["UV_PYTHON_DOWNLOADS_JSON_URL"] = str(self.root / "downloads.json")

    def job(self, files=(), *, queue=(), gpu=False, script="main.py", workdir=".", **requirements):
        self.jobs += 1
        folder = AttemptFolder.of(self.paths, f"{self.jobs}.1")
        folder.create()
        (folder.code / workdir).mkdir(parents=True)
        write_files(folder.code, dict(files))
        spec = TaskSpec("test", Command("python", (script,)), requirements=Requirements(**requirements))
        settings = QueueSettings(name="test", packages=msgspec.convert(dict(queue), PackageSettings))
        setup = Setup(self.paths, folder, {})
        setup.environment = dict(self.variables)
        gpus = (Gpu("0"),) * gpu
        return Job(f"{self.jobs}.1", spec, settings, gpus, folder, folder.code, folder.code / workdir, {}, setup)

    def prepare(self, *args, existing_python=None, **options):
        job = self.job(*args, **options)
        try:
            return Prepared(job, envs.prepare(job, existing_python))
        finally:
            print(log_of(job))  # shown if the test fails

    def build_bundle(self, job, *args, image=False, **variables):
        """Write the bundle, move it, and run it."""
        wants_uv = envs.write_bundle(job, job.folder.scratch, image=image, gpus=False)
        bundle, folder = job.folder.scratch.rename(job.folder.path / "moved here"), job.folder.path / "built"
        script = 'sh "$1/build.sh" "$2" "$3" $4 && . "$3/activate.sh" && python -c "import toy; print(toy.__file__)"'
        argv = ["sh", "-c", script, "sh", bundle, job.root, folder, *args]
        done = subprocess.run(argv, env=self.variables | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return wants_uv, done, json.loads((folder / "facts.json").read_text())


def log_of(job):
    log = job.folder.log(Part.SETUP)
    return log.read_text() if log.exists() else ""


class Prepared:
    def __init__(self, job, environment):
        self.job, self.environment, self.facts, self.log = job, environment, job.setup.facts, log_of(job)
        self.base = environment.mounts[-2].path

    def sh(self, command):
        variables = self.job.setup.environment
        variables = {**variables, **self.environment.variables(variables["PATH"])}
        done = subprocess.run(
            command, shell=isinstance(command, str), cwd=self.job.cwd, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def python(self, code):
        return self.sh([self.environment.python, "-c", code])

    def version(self, module):
        code = f"try:\n import {module}\n print({module}.VERSION)\nexcept ImportError: pass"
        return self.python(code) or None

    def end(self):
        envs.release(self.job.setup.paths, self.job.folder)
        remove_tree(self.job.folder.private)
