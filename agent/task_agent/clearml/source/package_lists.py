"""A task's `script.requirements`: who wrote its lists, and how frozen ones are written back.

ClearML keeps no record of an edit, but each writer leaves a trace. We store a digest beside each list that we freeze.
clearml-agent stores its freeze as an array of pins, and saves the earlier list under `org_pip` or `org_conda`. The
web UI and the SDK always store text.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field
from packaging.utils import canonicalize_name

from task_agent.clearml.source.api import Json
from task_agent.model.attempt import Facts
from task_agent.model.task import Provenance, Requirements

Lines = str | list[str]
_UNPINNED = re.compile(r"\w[\w.-]*(?<!\.whl)\s*(\[[^]]*\])?\s*($|[<>~!;]|==.*\*)")


class PackageLists(Struct):
    pip: Lines = ""
    org_pip: Lines | None = None  # empty if the task had no such list before it was frozen
    conda: Lines = ""
    org_conda: Lines | None = None
    conda_env_json: str | dict[str, Any] = ""
    # When the web UI saves an edit, it renames the keys that it does not know to camel case.
    pip_digest: str = field(default="", name="pipDigest")
    conda_digest: str = field(default="", name="condaDigest")


class _StoredList(NamedTuple):
    lines: Lines
    original: Lines | None
    digest: str

    @property
    def provenance(self) -> Provenance:
        if self.digest:
            return Provenance.FROZEN if self.digest == _digest(self.lines) else Provenance.EDITED
        if self.original is None or self.original == self.lines:
            return Provenance.WRITTEN
        is_array_of_pins = isinstance(self.lines, list) and not any(map(_UNPINNED.match, _entries(self.lines)))
        return Provenance.PRESUMED_FROZEN if self.lines and is_array_of_pins else Provenance.EDITED


def read_lists(lists: PackageLists) -> Requirements:
    """Return the lists as a task's requirements. An edited list has no original: the edit has taken its place."""
    pip = _StoredList(lists.pip, lists.org_pip, lists.pip_digest)
    conda = _StoredList(lists.conda, lists.org_conda, lists.conda_digest)
    export = lists.conda_env_json if conda.provenance is not Provenance.EDITED else ""
    return Requirements(
        recorded=text_of(pip.lines),
        original=text_of(pip.original) if pip.provenance.is_freeze else None,
        provenance=pip.provenance,
        conda=text_of(conda.lines),
        conda_original=text_of(conda.original if conda.provenance.is_freeze else conda.lines),
        conda_provenance=conda.provenance,
        conda_export=(export if isinstance(export, str) else msgspec.json.encode(export).decode()) if export else None,
    )


def with_frozen_lists(stored: Json, asked: Requirements, facts: Facts) -> Json:
    """Return `stored`, the server's lists, with what the attempt installed in their place.

    A list that a user wrote or edited becomes the original. One that has changed since it was read as `asked` stays.
    """
    lists = dict(stored)
    for key, read, frozen in (("pip", asked.recorded, facts.packages), ("conda", asked.conda, facts.conda_packages)):
        current = _StoredList(stored.get(key) or "", stored.get(f"org_{key}"), stored.get(f"{key}Digest") or "")
        if not frozen or (text_of(current.lines) != read and current.provenance is not Provenance.FROZEN):
            continue
        if not current.provenance.is_freeze:
            lists[f"org_{key}"] = current.lines
        if key == "conda" and current.provenance is Provenance.EDITED:
            lists.pop("conda_env_json", None)  # it is older than the edit, and would outrank it in a clone
        lists[key], lists[f"{key}Digest"] = list(frozen), _digest(list(frozen))
    return lists


def text_of(lines: Lines | None) -> str | None:
    """Return a field that may be stored as text or as an array of lines, as text. None if it is blank."""
    text = "\n".join(lines) if isinstance(lines, list) else lines
    return text if text and text.strip() else None


def _entries(lines: Lines) -> Iterator[str]:
    """Yield the lines that are not blank, without their comments."""
    for line in (text_of(lines) or "").splitlines():
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            yield entry


def _digest(lines: Lines) -> str:
    """Hash a list, ignoring order and the spelling of names, both of which clearml-agent's next freeze changes."""
    entries = (re.sub(r"^\w[\w.-]*", lambda name: canonicalize_name(name[0]), entry) for entry in _entries(lines))
    return hashlib.sha256("\n".join(sorted(entries)).encode(errors="replace")).hexdigest()
