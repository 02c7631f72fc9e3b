"""What the Kubernetes and Slurm rigs share: a script that runs in network, mount and process namespaces of its own."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.netns import Namespace

# It takes longer than the two seconds that a command's leftovers get.
SAVES_SLOWLY = """\
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(3), print("saved"), sys.exit(0)))
print("ready", flush=True)
time.sleep(3600)
"""


class Cluster:
    """The script prints `ready` and then reads its input. When that closes, everything that it started ends."""

    def __init__(self, script, **environment):
        self.folder = Path(tempfile.mkdtemp(prefix="rig-", dir="/var/tmp"))  # short enough for sockets
        self.folder.chmod(0o755)
        self.network = Namespace()
        self.prefix = self.network.prefix
        self.env = {}  # what a client needs
        private = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with open(self.folder / "rig.log", "w") as log:
            self._script = subprocess.Popen(
                [*self.prefix, *private, "bash", "-e", Path(__file__).with_name(script)],
                cwd=self.folder,
                env={"PATH": "/usr/sbin:/usr/bin", "HOME": str(self.folder), **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        if self._script.stdout.readline() != b"ready\n":
            logs = [f"{log.name}:\n{log.read_text(errors='replace')[-2000:]}" for log in self.folder.glob("*.log")]
            self.close()
            raise AssertionError(f"{script} failed\n" + "\n".join(logs))

    def run(self, *argv, stdin=None):
        """Runs one of the cluster's own clients."""
        command = [*self.prefix, *map(str, argv)]
        done = subprocess.run(command, env={**os.environ, **self.env}, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, f"{argv} exited with {done.returncode}\n{done.stderr}"
        return done.stdout.strip()

    def close(self):
        self._script.communicate()
        self.network.close()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
