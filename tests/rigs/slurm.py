"""A real Slurm with one node. It has no accounting, so `sacct` does not work, and it enforces no memory limit."""

import re

from tests.rigs.cluster import Cluster
from tests.support.rigs import needs


class Slurm(Cluster):
    def __init__(self):
        needs("slurmctld", "slurmd", "sbatch", "munged", root=True)
        super().__init__("slurm.sh")
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self.unshared = self.folder / "unshared"  # what is put here, the node does not see

    def jobs(self, fields="%i", states="all"):
        return self.run("squeue", "--noheader", f"--states={states}", f"--format={fields}").splitlines()

    def status_queries(self):
        """How often the controller has been asked about jobs, by its own count."""
        return sum(map(int, re.findall(r"REQUEST_JOB_(?:USER_)?INFO\w* .*? count:(\d+)", self.run("sdiag"))))
