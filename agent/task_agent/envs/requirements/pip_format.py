"""Parse pip's requirements format, as people and tools write it, into lines of one normalized form."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement

from task_agent.envs.portable.lines import canonical
from task_agent.envs.requirements.paths import in_own_checkout, is_conda_build, locate, path_in
from task_agent.envs.requirements.toml_tables import with_markers
from task_agent.model.errors import InvalidSpec

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_INDEX_OPTIONS = (
    "--index-url",
    "--extra-index-url",
    "--no-index",
    "--find-links",
    "--trusted-host",
    "--no-binary",
    "--only-binary",
    "--pre",
)
_PATH_OPTIONS = ("--requirement", "--constraint", "--find-links")
_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_URL = re.compile(r"(?:([\w.-]+)\s*(\[[^]]*\])?\s*@\s*)?((?:[a-z+]+://|git\+git@|file:)\S+?);?(?:\s+;?\s*(.*))?")
_NAMED_PATH = re.compile(r"([\w.-]+)\s*(\[[^]]*\])?\s*@\s*(?![\w+@.-]+:)([^\s;][^;]*)(?:;(.*))?")
_ARCHIVE = r"(?:whl|zip|tar(?:\.(?:gz|bz2|xz|lz|lzma))?|t[gbxl]z)"
_PATH = re.compile(
    rf"((?:[.~]|[^\s=<>!@;\[]*/|[^\s=<>!@;\[]+\.(?={_ARCHIVE}\s*(?:$|[;\[])))[^;\[]*)(\[[^]]*\])?\s*(?:;\s*(.*))?"
)
_OLD_SPECIFIER = re.compile(r"[\w.-]+(\[[^]]*\])?(\s*,?\s*([<>]=?|[=!~]=)\s*[\w.*+-]+)+")
_DEBIAN_ARTIFACT = re.compile(r"pkg[-_]resources *== *0\.0\.0")
UNDECODABLE = "\ufffd"


class RequirementList(Struct):
    """What one file or recorded list asks for. Paths are relative to the code's root, or absolute."""

    source: str | None  # for the log; None for the empty list of a task that has none
    lines: list[str] = []
    local: list[str] = []  # lines that name a file or a folder
    options: list[str] = []  # such as --index-url
    constraints: list[str] = []
    overrides: list[str] = []  # replace what any package requires
    hints: list[str] = []  # constraints that are dropped if they conflict
    optional: list[str] = []  # names
    complete: bool = False  # it pins every dependency
    python: str | None = None  # a range of versions
    remarks: list[str] = []  # for the log
    substitutions: list[str] = []  # how the lines differ from what the source says
    fall_back_always: bool = False  # to the next list; otherwise only if this one is specific to another machine


class _PathLine(NamedTuple):
    """The parts of a requirement that names a file or a folder, in any of its spellings."""

    name: str
    extras: str
    path: str
    marker: str
    fragment: str = ""  # of a file: URL


def read_text(path: Path) -> str:
    """Read UTF-8, or what a byte-order mark says. Other bytes become UNDECODABLE, which only a comment may hold."""
    with path.open("rb") as file:
        return path.read_text(json.detect_encoding(file.read(4)), errors="replace")


def parse(
    text: str, source: str, root: Path, variables: Mapping[str, str] | None = None, folder: Path | None = None
) -> RequirementList:
    """Parse the text of a requirements file. Paths in it start from `folder`, or else from the code's root."""
    reader = RequirementsParser(RequirementList(source), root, variables or {})
    reader.read(text, source, folder or root)
    return reader.wanted


class RequirementsParser:
    """Adds the lines that it reads to `wanted`. `${NAME}` in a line is replaced from `variables`."""

    def __init__(self, wanted: RequirementList, root: Path, variables: Mapping[str, str]) -> None:
        self.wanted, self._root, self._variables = wanted, root, variables
        self._reading: list[Path] = []

    def read_file(self, path: Path, constraints: bool = False) -> None:
        """Read a file, unless it is already being read, as happens when files include each other."""
        name = os.path.relpath(path, self._root)
        if not path.is_file():
            raise InvalidSpec(
                f"the requirements file {name} does not exist", "check the path, and that git has the file"
            )
        if path.resolve() not in self._reading:
            self._reading.append(path.resolve())
            self.read(read_text(path), name, path.parent, constraints)
            self._reading.pop()

    def read(self, text: str, name: str, folder: Path, constraints: bool = False) -> None:
        """Read each line of `text`. Raise InvalidSpec, with `name` and the line's number, for a bad one."""
        for number, line in _logical_lines(text):
            line = re.sub(r"(^|\s+)#.*", "", line)
            line = re.sub(r"\$\{(\w+)\}", lambda match: self._variables.get(match[1], match[0]), line)
            if not line:
                continue
            if _DEBIAN_ARTIFACT.fullmatch(line):
                self.wanted.remarks.append(f"{line} is left out: it is not a package, but a bug of Debian's pip freeze")
                continue
            try:
                self.add(line, folder, constraints)
            except (ValueError, OSError) as error:
                hint = "write it as pip takes it, such as numpy==2.1.0"
                reason = str(error).partition("\n")[0]
                raise InvalidSpec(f"{name}, line {number}: {line!r} is not a requirement: {reason}", hint) from error

    def add(self, line: str, folder: Path, constraints: bool = False) -> None:
        """Add one line, whose paths start from `folder`.

        Raise ValueError if it is neither a requirement nor an option.
        """
        if UNDECODABLE in line:
            raise ValueError("it is not UTF-8; save the file in that encoding")
        lines = self.wanted.constraints if constraints else self.wanted.lines
        match = _OPTION.fullmatch(line)
        if not match:
            lines += self._requirement(line, folder, "")
            return
        option, value = _SHORT.get(match[1], match[1]), match[2]
        if option == "--editable":
            lines += self._requirement(value, folder, "-e ")
            return
        another = re.search(r"(^|\s)(--\w|-[if] ).*", value)  # a second option on the same line
        if another and option in _INDEX_OPTIONS:
            value = value[: another.start()]
            self.add(another[0].strip(), folder)
        value = shlex.split(value)[0] if value.startswith(("'", '"')) else value
        # `-r file:requirements.txt` is how many an environment.yml names its pip list.
        value = path_in(value) if value.startswith("file:") and option in _PATH_OPTIONS else value
        if option in ("--requirement", "--constraint") and "://" not in value:
            path = in_own_checkout(Path(value), self._root) if os.path.isabs(value) else folder / value
            self.read_file(path, constraints or option == "--constraint")
        elif option == "--find-links" and "://" not in value:
            self.wanted.options.append(f"{option} {locate(value, folder, self._root)}")
        elif option in _INDEX_OPTIONS:
            self.wanted.options.append(f"{option} {value}".strip())
        else:
            self.wanted.lines.append(line)

    def _requirement(self, line: str, folder: Path, editable: str) -> list[str]:
        """Return the normalized line in a list. The list is empty if the line went into `wanted.local` instead."""
        line, *rest = re.split(r"\s+(?=--\w)", re.sub(r"--hash\s+", "--hash=", line))
        options = "".join(f" {option}" for option in sorted(rest))
        if match := _NAMED_PATH.fullmatch(line):  # uv takes `name @ ./folder`
            named = _PathLine(*match.groups(""))
        elif match := _URL.fullmatch(line):
            name, extras, url, marker = match.groups("")
            if url.startswith("git+file:") and self._is_old_checkout(path_in(url).rsplit("@", 1)[0]):
                url = re.sub(r"@[^#]*", "", url.removeprefix("git+"))
            if not url.startswith("file:"):
                return [_url_line(name, extras, url, marker) + options]
            fragment = url.partition("#")[2]
            named = _PathLine(name or _name_in(url), extras or _egg_extras(fragment), path_in(url), marker, fragment)
        elif match := _PATH.fullmatch(f"./{line}" if editable and not _PATH.fullmatch(line) else line):
            path, extras, marker = match.groups("")
            named = _PathLine("", extras, path, marker)
        else:
            return [normalize(line) + options]
        return self._path_requirement(named, folder, editable, re.findall(r"--hash=(\S+)", options))

    def _path_requirement(self, named: _PathLine, folder: Path, editable: str, hashes: list[str]) -> list[str]:
        """Add a file or a folder to `wanted.local`. For one that is not on this machine, return a line instead."""
        name, extras, path, marker, fragment = named._replace(path=named.path.strip())
        subdirectory = "".join(re.findall(r"(?:^|&)subdirectory=([^&]*)", fragment))
        place = locate(os.path.join(path, subdirectory), folder, self._root)
        if (self._root / place).is_dir():
            if hashes:
                raise ValueError("a folder has no hash")
            self.wanted.local.append(with_markers(editable + place + extras, marker))
            return []
        if (self._root / place).exists():
            hashes = hashes or [found.replace("=", ":") for found in re.findall(r"(?:^|&)(sha\d+=\w+)", fragment)]
            self.wanted.local.append(with_markers(place + extras, marker) + "".join(f" --hash={one}" for one in hashes))
            return []
        if hashes or place.startswith(".") or not path.startswith(("/", "~")):
            raise ValueError(f"there is no {place} in the task's code")
        if name and is_conda_build(place):
            wheel = re.search(r"/[\w.]+-([^-/]+)-[^/]*\.whl$", place)
            line = f"{name}{extras}=={wheel[1]}" if wheel else name + extras
            self.wanted.substitutions.append(f"{line} is installed by name: {place} is only where conda built it")
            return [normalize(with_markers(line, marker))]
        # The path may be in the task's image or on its cluster, so whoever installs the list decides.
        url = Path(locate(path, folder, self._root)).as_uri() + (f"#{fragment}" if fragment else "")
        return [_url_line(name, extras, url, marker)]

    def _is_old_checkout(self, path: str) -> bool:
        return in_own_checkout(Path(path), self._root) != Path(path)


@lru_cache(maxsize=4096)
def normalize(line: str) -> str:
    """Return a requirement in one spelling for all that mean the same."""
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        if _OLD_SPECIFIER.fullmatch(line):  # such as >=1.0.*, which the installers still take
            return line.replace(" ", "")
        raise
    requirement.name = canonical(requirement.name)
    requirement.extras = set(map(canonical, requirement.extras))
    return str(requirement)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Join continued lines, and yield each result with the number of its last line."""
    pending = ""
    for number, line in enumerate([*text.removeprefix("\ufeff").splitlines(), ""], 1):
        if line.rstrip().endswith("\\") and not line.lstrip().startswith("#"):
            pending += line.rstrip()[:-1]
        else:
            yield number, (pending + line).strip()
            pending = ""


def _url_line(name: str, extras: str, url: str, marker: str) -> str:
    url = re.sub(r"^git\+(git@[^:/]+)[:/]", r"git+ssh://\1/", re.sub("^git://", "git+git://", url))
    address, _, fragment = url.partition("#")
    parts = [part for part in fragment.split("&") if part and not part.startswith("egg=")]
    if not name:
        name, extras = _name_in(url), _egg_extras(fragment)
    url = f"{address}#{'&'.join(parts)}" if parts else address
    return with_markers(f"{canonical(name)}{extras} @ {url}" if name else url, marker)


def _egg_extras(fragment: str) -> str:
    return "".join(re.findall(r"egg=[^&[]*(\[[^]]*\])", fragment))


def _name_in(url: str) -> str:
    match = re.search(r"[#&]egg=([\w.-]+?)(?:-\d[^&]*|\[|==|&|$)|/([\w.]+)-[^/]*\.whl(?:$|[#?])", url)
    return match[1] or match[2] if match else ""
