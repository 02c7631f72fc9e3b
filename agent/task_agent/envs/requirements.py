"""Requirements files, as people and tools write them, read into lines of one form."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement

from task_agent.envs.lines import with_markers
from task_agent.envs.portable.orders import canonical, name_of
from task_agent.model.errors import InvalidSpec

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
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
_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_URL = re.compile(r"(?:([\w.-]+)\s*(\[[^]]*\])?\s*@\s*)?((?:[a-z+]+://|git\+git@|file:)\S+?);?(?:\s+;?\s*(.*))?")
_BEFORE_PATH = re.compile(r"^[\w.-]+\s*(\[[^]]*\])?\s*@\s*(?=[./])")  # uv takes `name @ ./folder`
_PATH = re.compile(
    r"((?:[.~]|[^\s=<>!@;\[]*/|\S+\.(?=(?:whl|tar\.gz|zip)(?:$|[\s;\[])))[^;\[]*)(\[[^]]*\])?\s*(?:;\s*(.*))?"
)
_OLD_SPECIFIER = re.compile(r"[\w.-]+(\[[^]]*\])?(\s*,?\s*([<>]=?|[=!~]=)\s*[\w.*+-]+)+")
_PHANTOM = re.compile(r"pkg[-_]resources *== *0\.0\.0")
_CONDA_ONLY = {"python", "cudatoolkit", "cpuonly", "pytorch-cuda", "pytorch-mutex"}


class Wanted(Struct):
    """What one source asks for. Paths are relative to the code's root, or absolute."""

    source: str
    lines: list[str] = []
    local: list[str] = []
    options: list[str] = []
    constraints: list[str] = []
    overrides: list[str] = []  # in place of what any package asks for
    hints: list[str] = []  # constraints that give way if they conflict
    optional: list[str] = []  # names
    complete: bool = False  # it pins every dependency
    python: str = ""  # a specifier
    remarks: list[str] = []  # for the log


def read_text(path: Path) -> str:
    """UTF-8, or what its byte-order mark says."""
    with path.open("rb") as file:
        return path.read_text(json.detect_encoding(file.read(4)), errors="replace")


def parse(
    text: str, source: str, root: Path, variables: Mapping[str, str] | None = None, folder: Path | None = None
) -> Wanted:
    """Paths in the text start from `folder`, or else from the code's root."""
    reader = Reader(Wanted(source), root, variables or {})
    reader.read(text, source, folder or root)
    return reader.wanted


class Reader:
    """Adds to `wanted`. `variables` fill `${NAME}`."""

    def __init__(self, wanted: Wanted, root: Path, variables: Mapping[str, str]) -> None:
        self.wanted, self._root, self._variables = wanted, root, variables
        self._reading: list[Path] = []

    def read_file(self, path: Path, constraints: bool = False) -> None:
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
        from_conda = False
        for number, line in _logical_lines(text):
            if heading := re.fullmatch(r"# *(conda|pip) packages", line, re.IGNORECASE):
                from_conda = heading[1].lower() == "conda"
            line = re.sub(r"(^|\s+)#.*", "", line)
            line = re.sub(r"\$\{(\w+)\}", lambda match: self._variables.get(match[1], match[0]), line)
            if not line or (from_conda and name_of(line) in _CONDA_ONLY):
                continue
            if _PHANTOM.fullmatch(line):
                self.wanted.remarks.append(f"{line} is left out: it is no package, but a slip of Debian's pip freeze")
                continue
            if from_conda:
                self.wanted.optional.append(name_of(line))
            try:
                self.add(line, folder, constraints)
            except (ValueError, OSError) as error:
                hint = "write it as pip takes it, such as numpy==2.1.0"
                reason = str(error).partition("\n")[0]
                raise InvalidSpec(f"{name}, line {number}: {line!r} is not a requirement: {reason}", hint) from error

    def add(self, line: str, folder: Path, constraints: bool = False) -> None:
        """Raises ValueError for what is not a requirement."""
        lines = self.wanted.constraints if constraints else self.wanted.lines
        if not (match := _OPTION.fullmatch(line)):
            lines += self._requirement(line, folder, "")
            return
        option, value = _SHORT.get(match[1], match[1]), match[2]
        if option == "--editable":
            lines += self._requirement(value, folder, "-e ")
            return
        if option in _INDEX_OPTIONS and (another := re.search(r"(^|\s)(--\w|-[if] ).*", value)):
            value = value[: another.start()]
            self.add(another[0].strip(), folder)
        value = shlex.split(value)[0] if value.startswith(("'", '"')) else value
        if option in ("--requirement", "--constraint") and "://" not in value:
            # `-r file:requirements.txt` is how many an environment.yml names its pip list.
            self.read_file(folder / value.removeprefix("file:"), constraints or option == "--constraint")
        elif option == "--find-links" and "://" not in value:
            self.wanted.options.append(f"{option} {self._place(value, folder)}")
        elif option in _INDEX_OPTIONS:
            self.wanted.options.append(f"{option} {value}".strip())
        else:
            self.wanted.lines.append(line)

    def _requirement(self, line: str, folder: Path, editable: str) -> list[str]:
        line, *rest = re.split(r"\s+(?=--\w)", re.sub(r"--hash\s+", "--hash=", line))
        options = "".join(f" {option}" for option in sorted(rest))
        required = re.findall(r"--hash=(\S+)", options)
        if match := _URL.fullmatch(_BEFORE_PATH.sub(r"\g<0>file:", line)):
            name, extras, url, marker = match.groups("")
            if not url.startswith("file:"):
                return [_url_line(name, extras, url, marker) + options]
            path = unquote(urlsplit(url).path)
            name = name or _name_in(url)
        elif match := _PATH.fullmatch(line):
            (path, extras, marker), name = match.groups(""), ""
        else:
            return [normal(line) + options]
        place = self._place(path.strip(), folder)
        if (self._root / place).is_dir():
            if required:
                raise ValueError("a folder has no hash")
            self.wanted.local.append(with_markers(editable + place + extras, marker))
            return []
        if (self._root / place).exists():
            hashes = required or [found.replace("=", ":") for found in re.findall(r"[#&](sha\d+=\w+)", line)]
            self.wanted.local.append(with_markers(place + extras, marker) + "".join(f" --hash={one}" for one in hashes))
            return []
        if not name or required or place.startswith("."):
            raise ValueError(f"there is no {place} in the task's code")
        self.wanted.remarks.append(f"{path} is not on this machine, so {name} comes from the index")
        return [normal(with_markers(name + extras, marker))]

    def _place(self, path: str, folder: Path) -> str:
        """pip goes by the folder that it is run from, which is either the file's or the root."""
        path = os.path.expanduser(path)
        near, far = (Path(os.path.normpath(start / path)) for start in (folder, self._root))
        is_project = [any((place / name).exists() for name in PROJECT_FILES) for place in (near, far)]
        chosen = far if (far.exists() and not near.exists()) or is_project == [False, True] else near
        if not chosen.is_relative_to(self._root):
            return str(chosen)
        return "." if chosen == self._root else f"./{chosen.relative_to(self._root)}"


@lru_cache(maxsize=4096)
def normal(line: str) -> str:
    """One spelling for all that mean the same."""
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
        name, extras = _name_in(url), "".join(re.findall(r"egg=[^&[]*(\[[^]]*\])", fragment))
    url = f"{address}#{'&'.join(parts)}" if parts else address
    return with_markers(f"{canonical(name)}{extras} @ {url}" if name else url, marker)


def _name_in(url: str) -> str:
    match = re.search(r"[#&]egg=([\w.-]+?)(?:-\d[^&]*|\[|==|&|$)|/([\w.]+)-[^/]*\.whl(?:$|[#?])", url)
    return match[1] or match[2] if match else ""
