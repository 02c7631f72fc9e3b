"""A whole backend: no environment is built, and the task runs on a Python that is already there, under `nice`."""

import os
import shutil

from task_agent.backend import Check, Job, Launch, ProcessBackend, Section


class NicedOptions(Section, frozen=True):
    """The `niced` section of a queue file."""

    python: str = "python3"
    level: int = 10


class NicedBackend(ProcessBackend[NicedOptions]):
    Options = NicedOptions

    def probe(self, thorough: bool = False) -> list[Check]:
        found = shutil.which(self.options.python)
        return [Check(self.options.python, bool(found), found or "not found", "correct niced.python")]

    def prepare(self, job: Job) -> Launch:
        # A task that calls `python` must get the same one.
        programs = job.folder.layer / "bin"
        shutil.rmtree(programs, ignore_errors=True)
        programs.mkdir(parents=True)
        (programs / "python").symlink_to(shutil.which(self.options.python) or self.options.python)
        job.setup.say(f"running on {self.options.python} at niceness {self.options.level}")
        argv = ["nice", f"--adjustment={self.options.level}", *job.spec.command.argv(self.options.python)]
        return Launch(argv, {"PATH": f"{programs}{os.pathsep}{job.setup.environment['PATH']}"})
