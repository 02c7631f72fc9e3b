"""Submitting from within a task. The new task must not depend on what is deleted when this one ends."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from task_agent.model.errors import InvalidSpec
from task_agent.model.task import InPlace, Repository, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.handover import read_handover
from task_agent.node.paths import Paths

_KEEP_FILE = "USED-BY-A-FOLLOW-UP"
_RELATIVE_PATH = re.compile(r"(?<!\S)\.(?=[/\[\s]|$)")


class Parent:
    """The attempt from which this command is run."""

    def __init__(self, paths: Paths, attempt: str) -> None:
        self._folder = folder = AttemptFolder.of(paths, attempt)
        self._short_lived = (folder.layer, folder.private, folder.scratch, paths.cache)

    @classmethod
    def find(cls, paths: Paths) -> "Parent | None":
        task, number = os.environ.get("TASK_AGENT_TASK_ID"), os.environ.get("TASK_AGENT_ATTEMPT")
        return cls(paths, f"{task}.{number}") if task and number else None

    def own_program(self, arguments: tuple[str, ...]) -> tuple[str, ...]:
        """Replace a program of the parent's environment, such as sys.executable, by the follow-up's own."""
        program, *rest = arguments
        if not self._is_short_lived(program):
            return arguments
        name = os.path.basename(program)
        return tuple(rest) if name.startswith("python") and rest and rest[0].endswith(".py") else (name, *rest)

    def hand_over(self, spec: TaskSpec) -> TaskSpec:
        """Return a spec that outlives the parent. Raises InvalidSpec if it names one of the agent's own files."""
        spec = self._with_same_packages(spec)
        # A search path passes over the folders that are gone.
        values = [value for name, value in spec.environment.items() if not name.endswith("PATH")]
        used = [*spec.command.args, *values, *spec.linked]
        if text := next(filter(self._is_short_lived, used), None):
            raise InvalidSpec(
                f"{text} belongs to the submitting task's environment, which is deleted when that task ends",
                "copy what the new task needs to TASK_AGENT_OUTPUT_DIR",
            )
        used += [*spec.environment.values(), *spec.python_path]
        used += spec.requirements.inherited.pip if spec.requirements.inherited else ()
        if isinstance(spec.code, InPlace | Repository):
            used.append(spec.code.path if isinstance(spec.code, InPlace) else spec.code.url)
        if any(_mentions(text, self._folder.code) for text in used):
            # A checkout in which its task wrote nothing is deleted at the end.
            (self._folder.code / _KEEP_FILE).write_text("A task that this one submitted needs this folder.\n")
        return spec

    def _with_same_packages(self, spec: TaskSpec) -> TaskSpec:
        asked = spec.requirements
        if not asked.activated:
            return spec
        handover = read_handover(Path(asked.activated).parents[1])
        if not handover:
            is_gone_soon = self._is_short_lived(asked.activated)
            return replace(spec, requirements=replace(asked, activated=None)) if is_gone_soon else spec
        packages, python_path = handover.packages, handover.python_path
        if isinstance(spec.code, Repository) or not Path.cwd().is_relative_to(handover.code):  # another project
            python_path = tuple(os.path.join(handover.code, path) for path in python_path)
            if packages:
                pip = (_RELATIVE_PATH.sub(lambda _: handover.code, line, count=1) for line in packages.pip)
                packages = replace(packages, pip=tuple(pip))
        asked = replace(asked, activated=handover.activated, inherited=packages)
        return replace(spec, requirements=asked, python_path=python_path)

    def _is_short_lived(self, text: str) -> bool:
        return any(_mentions(text, folder) for folder in self._short_lived)


def _mentions(text: str, folder: Path) -> bool:
    return bool(re.search(re.escape(str(folder)) + r"(?![\w.-])", text))
