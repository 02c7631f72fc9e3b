"""Real Docker and podman, each with storage of its own, in a private network. Images are made from `debian_root()`."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.netns import Namespace
from tests.support.rigs import cached, debian_root, needs
from tests.support.waiting import wait_for

BASE = "localhost/rig/base:1"
UID = 61234  # of an ordinary user who may use Docker, and who owns the rootless podman
AS_USER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
UNUSED = ["./usr/share/doc", "./usr/share/locale", "./usr/share/man", "./var/lib/apt/lists/*", "./var/cache", "./dev/*"]


def base_archive():
    """Debian with Python and without pip, as `docker import` takes it."""
    root = debian_root()

    def build(folder):
        excluded = [f"--exclude={pattern}" for pattern in UNUSED]
        subprocess.run(["tar", "-C", root, *excluded, "-cf", folder / "base.tar", "."], check=True)

    return cached("image", (root.name, UNUSED), build) / "base.tar"


class Engine:
    """A context manager. "The host's network" is `namespace`, so servers that containers call must run in that.

    Calling it runs the engine's own command line: `engine("ps", "-aq")`.
    """

    def __init__(self, namespace=None):
        self.namespace = namespace or Namespace()
        self._owns_namespace = namespace is None
        self.root = Path(tempfile.mkdtemp(prefix=f"{self.backend}-"))  # short, since it holds sockets
        self.root.chmod(0o755)
        self.socket = self.root / "run" / "api.sock"
        self.socket.parent.mkdir()
        self.host = f"unix://{self.socket}"
        self._daemon = None
        self._images = set()

    def __call__(self, *args, check=True, **options):
        done = subprocess.run([*self.command, *map(str, args)], capture_output=True, cwd=self.root, **options)
        assert not (check and done.returncode), f"{args}: {done.stdout.decode()}{done.stderr.decode()}"
        return done.stdout.decode().strip()

    def start(self):
        log = self.root / "daemon.log"
        with log.open("ab") as output:
            self._daemon = subprocess.Popen(
                self.serve, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=self.socket.parent
            )

        def answers():
            assert self._daemon.poll() is None, log.read_text()
            return self.socket.exists() and self("info", check=False).count("overlay")

        wait_for(answers, f"{self.backend} to answer")

    def stop(self):
        """Containers keep running."""
        if self._daemon and self._daemon.poll() is None:
            # Rootless podman may serve from a copy of itself, which SIGTERM does not reach.
            copies = [child for child in psutil.Process(self._daemon.pid).children() if self._serves(child)]
            self._daemon.terminate()
            self._daemon.wait()
            for copy in copies:
                with suppress(psutil.Error):
                    copy.kill()
        self._daemon = None
        self.socket.unlink(missing_ok=True)

    def _serves(self, process):
        with suppress(psutil.Error):
            return self.host in process.cmdline()

    def base(self):
        if BASE not in self._images:
            self("import", base_archive(), BASE)
            self._images.add(BASE)
        return BASE

    def image(self, name, script="", changes=(), files=None):
        """The base after unpacking `files` (path -> bytes) and running `script`, with Dockerfile lines as `changes`."""
        tag = f"localhost/rig/{name}:1"
        if tag not in self._images:
            archive = io.BytesIO()
            with tarfile.open(fileobj=archive, mode="w") as members:
                for path, data in (files or {}).items():
                    member = tarfile.TarInfo(path.lstrip("/"))
                    member.size, member.mode = len(data), 0o755
                    members.addfile(member, io.BytesIO(data))
            run = ["run", "-i", f"--name=make-{name}", "--network=host", self.base()]
            self(*run, "sh", "-ec", f"tar -C / -x\n{script}", input=archive.getvalue())
            lines = [f"--change={line}" for line in ('CMD ["sh"]', *changes)]
            self("commit", *lines, f"make-{name}", tag)
            self("rm", f"make-{name}")
            self._images.add(tag)
        return tag

    def containers(self):
        return self("ps", "-a", "--format={{.Names}}").split()

    def inspect(self, name):
        return json.loads(self("inspect", name))[0]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        try:
            if error and not self._daemon:
                self.start()
            for name in self("ps", "-aq", check=False).split():
                self("kill", name, check=False)
                self("rm", "-f", name, check=False)
        finally:
            self.stop()
            self._clean()
            for mount in sorted((part.mountpoint for part in psutil.disk_partitions(all=True)), reverse=True):
                if Path(mount).is_relative_to(self.root):
                    subprocess.run(["umount", "--lazy", mount], check=False)
            shutil.rmtree(self.root, ignore_errors=True)
            if self._owns_namespace:
                self.namespace.close()

    def _clean(self):
        pass


class Docker(Engine):
    backend = "docker"

    def __init__(self, namespace=None, flags=(), gpu_hook=False):
        """With `gpu_hook`, a program that does nothing stands in for NVIDIA's, so that requests for GPUs succeed."""
        needs("docker", "dockerd", root=True)
        super().__init__(namespace)
        (self.root / "daemon.json").write_text("{}")
        if gpu_hook:
            (self.root / "nvidia-container-runtime-hook").write_text("#!/bin/sh\n")
            (self.root / "nvidia-container-runtime-hook").chmod(0o755)
        self.command = ["/usr/bin/docker", "-H", self.host]
        self.serve = [
            *(*self.namespace.prefix, "env", f"PATH={self.root}:{os.environ['PATH']}"),
            *("dockerd", f"--group={UID}", "-H", self.host, f"--config-file={self.root}/daemon.json"),
            *(f"--data-root={self.root}/data", f"--exec-root={self.root}/x", f"--pidfile={self.root}/pid"),
            *(f"--cgroup-parent=/{self.root.name}", f"--containerd-namespace={self.root.name.replace('_', 'x')}"),
            *("--live-restore", "--iptables=false", *flags),
        ]

    def _clean(self):
        for cgroup in Path("/sys/fs/cgroup").glob(f"**/{self.root.name}"):
            with suppress(OSError):
                cgroup.rmdir()


class Podman(Engine):
    backend = "podman"
    CONF = """
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
lock_type = "file"
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[network]
network_config_dir = "{root}/run/networks"
"""

    def __init__(self, namespace=None):
        needs("podman", "runc", root=True)
        super().__init__(namespace)
        (self.root / "containers.conf").write_text(self.CONF.format(root=self.root))
        (self.root / "registries.conf").write_text('[[registry]]\nlocation = "127.0.0.1:5000"\ninsecure = true\n')
        self.command = [
            *(*self.namespace.prefix, *self._become(), f"CONTAINERS_CONF={self.root}/containers.conf"),
            *(f"CONTAINERS_REGISTRIES_CONF={self.root}/registries.conf", "podman", "--storage-driver=overlay"),
            *(f"--root={self.root}/run/data", f"--runroot={self.root}/run/x", f"--tmpdir={self.root}/run/tmp"),
        ]
        self.serve = [*self.command, "system", "service", "--time=0", self.host]

    def _become(self):
        return ["env"]


class RootlessPodman(Podman):
    """Its user exists only in a mount namespace, as do two CDI devices that stand in for GPUs and set GPU_0 and GPU_1.

    Where users may not open /dev/net/tun, its containers have only the networks `host` and `none`.
    """

    def _become(self):
        needs("newuidmap", "slirp4netns")
        home, etc = self.socket.parent, self.root / "etc"
        os.chown(home, UID, UID)
        (etc / "cdi").mkdir(parents=True)
        gpus = [{"name": number, "containerEdits": {"env": [f"GPU_{number}=given"]}} for number in "01"]
        (etc / "cdi/gpus.json").write_text(
            json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": gpus})
        )
        (etc / "passwd").write_text(f"root:x:0:0::/root:/bin/sh\nrig:x:{UID}:{UID}::{home}:/bin/sh\n")
        for name in ("subuid", "subgid"):
            (etc / name).write_text("rig:300000:65536\n")
        overlay = f'mount -t overlay -o lowerdir={etc}:/etc overlay /etc; exec "$@"'
        variables = ["PATH=/usr/bin:/usr/sbin", f"HOME={home}", f"XDG_RUNTIME_DIR={home}"]
        return ["unshare", "--mount", "sh", "-ec", overlay, "sh", *AS_USER, "env", "-i", *variables]

    def _clean(self):
        for record in self.socket.parent.glob("**/tmp/pause.pid"):  # of the process that holds the user namespace
            with suppress(psutil.Error):
                psutil.Process(int(record.read_text())).kill()


@contextmanager
def registry(engine):
    """A registry at 127.0.0.1:5000 in the engine's network. It admits `rig` with the password CANARY-registry."""
    needs("docker-registry")
    root = engine.root / "registry"
    root.mkdir(exist_ok=True)
    (root / "users").write_text("rig:$2b$04$65cl/u5WzIea1X5cCeLRaOzonnH2xOPSe1zYYhnuC16JoFpT6L9Pm\n")
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(root)}},
        "http": {"addr": "127.0.0.1:5000"},
    }
    config["auth"] = {"htpasswd": {"realm": "rig", "path": str(root / "users")}}
    (root / "config.yml").write_text(json.dumps(config))
    with (root / "log").open("w") as log:
        server = subprocess.Popen(
            [*engine.namespace.prefix, "docker-registry", "serve", root / "config.yml"], stdout=log, stderr=log
        )
    try:
        wait_for(lambda: "listening on" in (root / "log").read_text(), "the registry")
        yield "127.0.0.1:5000"
    finally:
        server.kill()
        server.wait()
