"""Submitting from within a task. The new task must not depend on what is deleted when this one ends."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from task_agent.model.errors import InvalidSpec
from task_agent.model.task import InPlace, Repository, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.handover import read_handover
from task_agent.node.paths import Paths

_KEEP_FILE = "USED-BY-A-FOLLOW-UP"
_RELATIVE_PATH = re.compile(r"(?<!\S)\.(?=[/\[\s]|$)")


class ParentTask:
    """The running attempt that submits a follow-up task."""

    def __init__(self, paths: Paths, attempt: str) -> None:
        self._folder = folder = AttemptFolder.of(paths, attempt)
        self._short_lived = (folder.layer, folder.private, folder.scratch, paths.cache)

    @classmethod
    def find(cls, paths: Paths, variables: Mapping[str, str]) -> "ParentTask | None":
        """Return the attempt that has these variables, or None if they are not a task's."""
        task, number = variables.get("TASK_AGENT_TASK_ID"), variables.get("TASK_AGENT_ATTEMPT")
        return cls(paths, f"{task}.{number}") if task and number else None

    def replace_program(self, arguments: Sequence[str]) -> Sequence[str]:
        """Replace a program of the parent's environment, such as sys.executable, by the follow-up's own."""
        program, *rest = arguments
        if not self._is_short_lived(program):
            return arguments
        name = os.path.basename(program)
        return tuple(rest) if name.startswith("python") and rest and rest[0].endswith(".py") else (name, *rest)

    def make_independent(self, spec: TaskSpec, folder: Path) -> TaskSpec:
        """Return a spec that outlives the parent. Raises InvalidSpec if it names one of the agent's own files."""
        spec = self._with_same_packages(spec, folder)
        # A search path skips folders that are gone.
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

    def _with_same_packages(self, spec: TaskSpec, folder: Path) -> TaskSpec:
        """Replace the parent's environment, which looks like an activated one, by the list of its packages."""
        requirements = spec.requirements
        if not requirements.activated:
            return spec
        handover = read_handover(Path(requirements.activated).parents[1])
        if not handover:
            is_gone_soon = self._is_short_lived(requirements.activated)
            return replace(spec, requirements=replace(requirements, activated=None)) if is_gone_soon else spec
        packages, python_path = handover.packages, handover.python_path
        if isinstance(spec.code, Repository) or not folder.is_relative_to(handover.code):  # another project
            python_path = tuple(os.path.join(handover.code, path) for path in python_path)
            if packages:
                pip = (_RELATIVE_PATH.sub(lambda _: handover.code, line, count=1) for line in packages.pip)
                packages = replace(packages, pip=tuple(pip))
        requirements = replace(requirements, activated=handover.activated, inherited=packages)
        return replace(spec, requirements=requirements, python_path=python_path)

    def _is_short_lived(self, text: str) -> bool:
        return any(_mentions(text, folder) for folder in self._short_lived)


def _mentions(text: str, folder: Path) -> bool:
    return bool(re.search(re.escape(str(folder)) + r"(?![\w.-])", text))
