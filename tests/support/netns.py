"""A private network for engines, servers and programs that would otherwise call outside hosts."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from tests.support.rigs import needs

CLONE_NEWNET = 0x40000000


class Namespace:
    """Has only loopback. Unix sockets inside it are reachable from outside."""

    def __init__(self):
        needs("unshare", "nsenter", "ip", root=True)
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo up; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.path = f"/proc/{self._holder.pid}/ns/net"
        self.prefix = ["nsenter", f"--net={self.path}"]

    def close(self):
        self._holder.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


@contextmanager
def entered(path):
    """Moves this thread into a network namespace. Sockets, threads and processes made meanwhile stay there."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home, open(path) as target:
        assert libc.setns(target.fileno(), CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)
