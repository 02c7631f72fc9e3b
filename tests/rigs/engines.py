"""Real Docker and podman, each with storage of its own, in a private network. Images are made from `debian_root()`."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.netns import Namespace
from tests.support.rigs import cached, debian_root, needs
from tests.support.waiting import wait_for

BASE = "localhost/rig/base:1"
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
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()
            self._daemon = None
        self.socket.unlink(missing_ok=True)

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

    def __init__(self, namespace=None, flags=()):
        needs("docker", "dockerd", root=True)
        super().__init__(namespace)
        (self.root / "daemon.json").write_text("{}")
        self.command = ["/usr/bin/docker", "-H", self.host]
        self.serve = [
            *(*self.namespace.prefix, "dockerd", "-H", self.host, f"--config-file={self.root}/daemon.json"),
            *(f"--data-root={self.root}/data", f"--exec-root={self.root}/x", f"--pidfile={self.root}/pid"),
            *(f"--cgroup-parent=/{self.root.name}", f"--containerd-namespace={self.root.name.strip('_')}x"),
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
    """Its user exists only in a mount namespace. `as_user` is the prefix that runs a command as that user.

    Where users may not open /dev/net/tun, its containers have only the networks `host` and `none`.
    """

    UID = 61234

    def _become(self):
        needs("newuidmap", "slirp4netns", "setpriv")
        os.chown(self.socket.parent, self.UID, self.UID)
        added = {
            "passwd": f"rig:x:{self.UID}:{self.UID}::{self.socket.parent}:/bin/sh\n",
            "subuid": "rig:300000:65536\n",
            "subgid": "rig:300000:65536\n",
        }
        for name, line in added.items():
            (self.root / name).write_text(Path("/etc", name).read_text() + line)
        binds = "".join(f"mount --bind {self.root}/{name} /etc/{name}; " for name in added)
        self.as_user = [
            *("unshare", "--mount", "--propagation=slave", "sh", "-ec", f'{binds}exec "$@"', "sh"),
            *("setpriv", f"--reuid={self.UID}", f"--regid={self.UID}", "--clear-groups"),
        ]
        folders = [f"{name}={self.socket.parent}" for name in ("HOME", "XDG_RUNTIME_DIR")]
        return [*self.as_user, "env", "-i", "PATH=/usr/bin:/usr/sbin", *folders]

    def _clean(self):
        for record in self.socket.parent.glob("**/tmp/pause.pid"):  # of the process that holds the user namespace
            with suppress(psutil.Error):
                psutil.Process(int(record.read_text())).kill()
