"""An agent that file modes apply to, also when the tests run as root."""

import subprocess
from contextlib import contextmanager

from tests.support.rigs import needs


@contextmanager
def ordinary_user(agent):
    """Run the agent's commands as user 1000 of a user namespace, with no capabilities.

    That user owns what the tests' own user does, so it can reach their folders and their interpreter.
    """
    needs("unshare", "nsenter", root=True)
    command = ["unshare", "--map-user=1000", "--map-group=1000", "sh", "-c", "echo up; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n"
        agent.prefix += ["nsenter", f"--user=/proc/{holder.pid}/ns/user", "--preserve-credentials"]
        yield
