"""A wall clock that a test can step, for one agent's processes only.

Files are still stamped by the kernel's clock, as on a network file system whose server disagrees about the time.
libfaketime does not serve here: each process that is killed leaves a semaphore behind in /dev/shm.
"""

import struct
import subprocess
from pathlib import Path

from tests.support.rigs import needs


class WallClock:
    """Make it before the daemon starts."""

    def __init__(self, agent):
        needs("cc")
        self._file, library = agent.root / "clock-offset", agent.root / "wall_clock.so"
        self.offset_s = 0
        self._file.write_bytes(struct.pack("q", 0))
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", f'-DOFFSET_FILE="{self._file}"', "-o", library, source], check=True)
        agent.env["LD_PRELOAD"] = str(library)

    def step(self, seconds):
        self.offset_s += seconds
        with self._file.open("r+b") as file:  # in place, since every process has it mapped
            file.write(struct.pack("q", self.offset_s))
