"""Power cuts and reboots for an agent, in a fraction of a second each.

    with Power(agent) as power:        # before the agent's first command
        data = power.add_disk("data")  # another file system, for --link and --in-place
        agent.wait(agent.submit("train.py"))
        power.cut()
        agent("daemon", "--detached")

The state folder, with the cache in it, is an ext4 file system on a loop device. The calling thread moves into a mount
namespace of its own, so the test and every process that it starts see the disks and the boot id, and nobody else does.
The kernel is the same after a "boot": its uptime goes on, and folders outside the disks keep what they held.
"""

import ctypes
import fcntl
import os
import signal
import struct
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.rigs import needs
from tests.support.waiting import wait_for

BOOT_ID = "/proc/sys/kernel/random/boot_id"
CLONE_FS, CLONE_NEWNS = 0x200, 0x20000
EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH = 0x8004587D, 2
SYNC_FILE_RANGE_AND_WAIT, WHOLE_FILE = 7, ctypes.c_int64(0)
LIBC = ctypes.CDLL(None, use_errno=True)


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


def check(result):
    assert result == 0, os.strerror(ctypes.get_errno())


@contextmanager
def private_mounts():
    """Move this thread into a new mount namespace. Threads and processes made meanwhile stay there."""
    with open("/proc/thread-self/ns/mnt") as home:
        if LIBC.unshare(CLONE_NEWNS) != 0:
            pytest.skip(f"needs a mount namespace: {os.strerror(ctypes.get_errno())}")
        try:
            run("mount", "--make-rprivate", "/")
            yield
        finally:
            folder = os.getcwd()  # setns() moves to the root folder
            check(LIBC.unshare(CLONE_FS))  # and refuses while a newer thread shares this one's working folder
            check(LIBC.setns(home.fileno(), CLONE_NEWNS))
            os.chdir(folder)


class Disk:
    """An ext4 image, mounted at `folder`. The kernel releases its loop device with the last mount."""

    def __init__(self, image, folder, size):
        self.image, self.folder = image, folder
        folder.mkdir(exist_ok=True)
        run("mkfs.ext4", "-q", "-m0", "-E", "lazy_journal_init=1", image, size)
        self.mount()
        (folder / "lost+found").rmdir()

    def mount(self):
        # Nothing reaches the device by ext4's kindness: no commit every five seconds, no flush on a rename.
        run("mount", "-o", "loop,commit=600,noauto_da_alloc,noinit_itable", self.image, self.folder)

    def unmount(self):
        def unmounted():
            return subprocess.run(["umount", self.folder], capture_output=True).returncode == 0

        wait_for(unmounted, f"the last file in {self.folder} to be closed")
        # A task's mount namespace holds the file system a little longer, and mounting now would revive it as it was.
        wait_for(lambda: not run("losetup", "--associated", self.image), "the loop device to be released")

    def sync(self):
        """Write everything to the device."""
        run("sync", "--file-system", self.folder)

    def commit_journal(self):
        """Write names to the device but not contents, as any process's fsync does. A cut then leaves empty files."""
        os.utime(self.folder)
        run("sync", self.folder)

    def write_back(self, chosen):
        """Write all names to the device, and the contents of each file for which `chosen(path)` is true."""
        for folder, _, names in os.walk(self.folder):
            for path in (Path(folder, name) for name in names):
                if path.is_file() and not path.is_symlink() and chosen(path):
                    with path.open("rb") as file:  # unlike an fsync, this needs no commit for each file
                        check(LIBC.sync_file_range(file.fileno(), WHOLE_FILE, WHOLE_FILE, SYNC_FILE_RANGE_AND_WAIT))
        self.commit_journal()

    def lose_power(self):
        """Let no more writes reach the device, the kernel's own included. This is how xfstests cuts the power."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", EXT4_GOING_FLAGS_NOLOGFLUSH))
        finally:
            os.close(descriptor)


class Power:
    """The power supply of `agent`'s machine. Neither `cut` nor `reboot` starts the daemon again."""

    def __init__(self, agent, size="2G"):
        needs("mkfs.ext4", "mount", root=True)
        if not os.access("/dev/loop-control", os.W_OK):
            pytest.skip("needs loop devices")
        self.agent, self.size, self.disks = agent, size, []
        self._folder = agent.root / "power"

    def __enter__(self):
        self._folder.mkdir()
        with ExitStack() as stack:
            stack.enter_context(private_mounts())
            stack.callback(self._release)
            self.state = self._attach(self.agent.state)
            (self._folder / "boot_id").touch()
            run("mount", "--bind", self._folder / "boot_id", BOOT_ID)
            self._new_boot_id()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def add_disk(self, name):
        """Mount one more file system that loses power with the state's, and return its folder."""
        return self._attach(self.agent.root / name).folder

    def sync(self):
        for disk in self.disks:
            disk.sync()

    def cut(self, written_back=None):
        """Lose the agent's processes, and all that has not reached a device, in one instant. Then boot.

        The kernel writes files back in any order. `written_back(path)` chooses those that it had got to.
        """
        self._freeze()
        for disk in self.disks:
            if written_back:
                disk.write_back(written_back)
            disk.lose_power()
        self._boot()

    def reboot(self):
        """Shut down in good order, and boot. The processes get SIGTERM, and the disks keep everything."""
        processes = self.agent.processes("task-agent: supervisor") + self.agent.processes("shim.py")
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        wait_for(lambda: not set(processes) & set(self.agent.processes()), "the daemon and the shims to end")
        self._boot()

    def _attach(self, folder):
        self.disks.append(Disk(self._folder / f"{len(self.disks)}.img", Path(folder), self.size))
        return self.disks[-1]

    def _freeze(self):
        """Stop every process, so that none sees its disk fail and tells the outside world."""
        frozen = set()
        while running := set(self.agent.processes()) - frozen:
            for process in running:
                with suppress(psutil.Error):
                    # Each thread by itself: a signal to the process may wait for one that is inside an fsync.
                    for thread in process.threads():
                        LIBC.tgkill(process.pid, thread.id, signal.SIGSTOP)
            frozen |= running

    def _boot(self):
        self.agent.kill_all()
        for disk in self.disks:
            disk.unmount()
            disk.mount()
        self._new_boot_id()

    def _new_boot_id(self):
        (self._folder / "boot_id").write_text(f"{uuid.uuid4()}\n")

    def _release(self):
        """Unmount the disks. Their images stay, and the daemon's log is put where `Agent` prints it from."""
        self.agent.kill_all()
        log, text = self.agent.state / "daemon.log", b""
        with suppress(OSError):
            text = log.read_bytes()
        for disk in self.disks:
            run("umount", "--lazy", disk.folder)  # lazy, since a failed test may have left a file open
        log.write_bytes(text)
