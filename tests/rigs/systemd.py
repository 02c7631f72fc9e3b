"""A Debian machine that boots a real systemd, in a container with no network."""

import os
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.rigs import cached, debian_root, needs
from tests.support.waiting import wait_for

PACKAGES = ("systemd", "systemd-sysv", "dbus", "libpam-systemd", "git", "ca-certificates", "adduser")
# Changes go to an overlay that only the container sees. systemd-nspawn exits with 133 to ask for a reboot.
BOOT = """
for group in $CGROUPS; do echo $$ >"$group/cgroup.procs"; done
mount -t overlay -o "lowerdir=$IMAGE,upperdir=upper,workdir=work,volatile" overlay root
mount -t tmpfs tmpfs /run
while
    systemd-nspawn -D root --boot --private-network --register=no --keep-unit --console=pipe --link-journal=no "$@"
    [ $? = 133 ]
do :; done
"""


def image():
    def build(folder):
        subprocess.run(["cp", "-a", f"{debian_root()}/.", folder], check=True)
        (folder / "etc/dpkg/dpkg.cfg.d/tests").write_text("force-unsafe-io\n")
        script = f"apt-get update; apt-get install -y --no-install-recommends {' '.join(PACKAGES)}; apt-get clean"
        env = {"PATH": "/usr/sbin:/usr/bin", "DEBIAN_FRONTEND": "noninteractive"}
        env.update((name, value) for name, value in os.environ.items() if name.lower().endswith("_proxy"))
        subprocess.run(["chroot", folder, "sh", "-ec", script], check=True, capture_output=True, env=env)
        (folder / "etc/apt/sources.list").write_text("")

    return cached("systemd", PACKAGES, build)


def new_cgroups(name):
    """systemd takes over the cgroups that it starts in, so it gets its own, below ours."""
    groups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for mount in {"": ("", "unified"), "name=systemd": ("systemd",)}.get(controllers, ()):
            if (parent := Path("/sys/fs/cgroup", mount, own.lstrip("/"))).joinpath("cgroup.procs").exists():
                (parent / name).mkdir()
                groups.append(parent / name)
    return groups


class Machine:
    """`binds` maps paths here to paths inside."""

    def __init__(self, folder, binds, root=None):
        needs("systemd-nspawn", "unshare", "nsenter", root=True)
        root = root or image()
        for name in ("upper", "work", "root"):
            (folder / name).mkdir(parents=True)
        self._cgroups = new_cgroups(f"task-agent-test-{os.urandom(4).hex()}")
        self._console = folder / "console.log"
        with self._console.open("w") as console:
            self._loop = psutil.Popen(
                ["unshare", "--mount", "sh", "-c", BOOT, "boot", *(f"--bind={a}:{b}" for a, b in binds.items())],
                cwd=folder,
                env={
                    "PATH": "/usr/sbin:/usr/bin",
                    "IMAGE": str(root),
                    "CGROUPS": " ".join(map(str, self._cgroups)),
                    "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1",
                },
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        self._init = None

    def __enter__(self):
        try:
            self._wait_for_boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        processes = [self._loop, *self._loop.children(recursive=True)] if self._loop.poll() is None else []
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        self._loop.wait()
        for group in self._cgroups:
            wait_for(lambda group=group: _removed(group), f"{group} to empty")

    def __call__(self, command, user="root", code=0, stdin=""):
        """Runs a shell command in the user's home, and checks its exit code unless that is None."""
        enter = ["nsenter", f"--target={self._init.pid}", "--all"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"]
        shell = ["sh", "-ec", f"cd; export LANG=C.UTF-8 DEBIAN_FRONTEND=noninteractive; {command}"]
        result = subprocess.run([*enter, *become, *shell], input=stdin, capture_output=True, text=True)
        assert code in (None, result.returncode), f"{command}: {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def write(self, path, text, user="root"):
        self(f"cat >{shlex.quote(path)}", user, stdin=text)

    def reboot(self):
        self("systemctl reboot", code=None)
        self._wait_for_boot()

    def _wait_for_boot(self):
        def new_init():
            assert self._loop.poll() is None, self._console.read_text()
            with suppress(psutil.Error):
                for container in self._loop.children():
                    for process in container.children():
                        if process.name() == "systemd" and process != self._init:
                            return process

        self._init = wait_for(new_init, "systemd to start")
        state = "systemctl is-system-running --wait"
        wait_for(lambda: self(state, code=None).stdout.strip() in ("running", "degraded"), "the boot to finish")


def _removed(group):
    with suppress(OSError):
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)
    return not group.exists()
