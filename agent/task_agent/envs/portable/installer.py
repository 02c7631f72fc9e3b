"""Running uv or pip on one virtual environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Iterable, NamedTuple

from . import dists
from .indexes import Indexes, pip_settings, variables_for_uv
from .orders import Failure, Interpreter, Method, NetworkFailure, Plan, bare, name_of, say

_NETWORK = re.compile(
    r"Failed to fetch|error sending request|Request failed after|Git operation failed|could not be queried"
    r"|40[13] (Unauthorized|Forbidden)|Retrying \(Retry|Could not fetch URL|Max retries exceeded|ReadTimeoutError"
    r"|too many 5\d\d error|No space left on device"
)
_FOREIGN = ("PYTHONPATH", "PYTHONHOME", "PIP_TARGET", "PIP_PREFIX", "UV_SYSTEM_PYTHON", "UV_NO_CONFIG", "UV_EXACT")
# What uv removes are stand-ins, and nobody should think that their own environment lost a package.
_UNSAID = (b"Using Python", b"Uninstalled ", b" - ")
_OLDEST_FOR_UV = (3, 8)


class Tools(NamedTuple):
    uv: str  # empty where there is none
    spare_pip: str
    work: Path  # a private folder
    link_mode: str


class Refused(Failure):
    """The installer did not take the list."""

    def __init__(self, message: str, hint: str, output: str) -> None:
        super().__init__(message, hint)
        self.output = output


class Installer:
    def __init__(
        self, root: "Path | None", python: Interpreter, below: "list[str]", method: Method, tools: Tools
    ) -> None:
        """With no `root`, it installs into the running interpreter's own folders."""
        self.python = f"{root}/bin/python" if root else sys.executable
        self.site = root / python.site if root else Path(sysconfig.get_path("purelib"))
        self.method, self.tools = method, tools
        self.below = dists.installed(below)
        own = pip_settings(os.environ, python.prefix)
        defaults = {} if {"index-url", "no-index"} & set(own) else method.defaults
        self._settings = {**defaults, **own}
        self._environment = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
        self._environment.update(PATH=os.pathsep.join([os.path.dirname(self.python), *os.get_exec_path()]))
        self._environment.update(PIP_USER="0", PIP_NO_INPUT="1", PIP_DISABLE_PIP_VERSION_CHECK="1")
        self._environment.update({"PIP_" + key.upper().replace("-", "_"): self._settings[key] for key in defaults})
        wants_pip = method.installer == "pip" or (
            method.installer == "auto" and (method.pip_arguments or sys.version_info < _OLDEST_FOR_UV)
        )
        self.with_uv = bool(tools.uv) and not wants_pip

    def indexes(self, plan: Plan) -> Indexes:
        return Indexes(self._settings, plan.options, self.method.public_index)

    def install(self, plan: Plan, lines: "list[str]", variables: "dict[str, dict[str, str]] | None" = None) -> None:
        """With `variables`, they are built without isolation. Those are also part of uv's key for the wheel."""
        if not lines:
            return
        indexes = self.indexes(plan)
        if not self.with_uv:  # one hash would make pip ask for all, of constraints and dependencies too
            keep = all("--hash" in line for line in lines)
            lines = [line if keep else re.sub(r" --hash=\S+", "", line) for line in lines]
        listed = [*indexes.lines(), *(line for line in lines if line not in plan.local)]
        arguments = [*indexes.arguments(self.with_uv), "-r", self._file("requirements", listed)]
        # Named in a file, a folder would get the wheel that uv built from it before its code was edited.
        arguments += [word for line in lines if line in plan.local for word in _local_arguments(line)]
        if plan.constraints or plan.hints:
            constraints = plan.constraints if self.with_uv else list(map(bare, plan.constraints))
            arguments += ["-c", self._file("constraints", constraints + plan.hints)]
        arguments += ["--no-build-isolation"] * (variables is not None)
        if self.with_uv:
            pins = [bare(line) for line in plan.lines if plan.complete and re.match(r"[^;]+(==| @ )", line)]
            pins += plan.overrides
            arguments += ["--overrides", self._file("overrides", pins)] * bool(pins)
            arguments += ["--excludes", self._file("excludes", plan.dropped)] * bool(plan.dropped)
            arguments += self.method.uv_arguments
            # Variables go by name, so a wheel from a bare URL could not be told from one built against other versions.
            arguments += ["--no-cache"] * ("" in (variables or {}))
            code, output = self._uv(indexes, arguments, variables or {})
            if code and _cache_is_damaged(output):
                say("uv's cache is damaged; emptying it")
                _run([self.tools.uv, "cache", "clean", "--no-config", "--force"], self._environment, quiet=True)
                code, output = self._uv(indexes, arguments, variables or {})
        else:
            code, output = self._pip(arguments, {**self.method.build_variables, **(variables or {})}, lines)
        if code:
            raise _failure("uv" if self.with_uv else "pip", output)

    def offered(self, plan: Plan, lines: "list[str]", page: str = "") -> "dict[str, str] | None":
        """The versions that uv would install, from `page` alone if given. None if one cannot be had."""
        indexes = Indexes({}, ["--no-index", "--find-links " + page]) if page else self.indexes(plan)
        wanted = self._file("offered", [*indexes.lines(), *map(bare, lines)])
        arguments = ["--dry-run", "--no-deps", "--reinstall", "-r", wanted, *self.indexes(plan).arguments(True)]
        arguments += ["-c", self._file("constraints", map(bare, plan.constraints))] * bool(plan.constraints)
        code, output = self._uv(indexes, arguments, {}, trial=True)
        if code and "error sending request" in output:
            raise NetworkFailure(f"{page or 'a package index'} cannot be reached")
        return None if code else dict(re.findall(r"^ \+ (\S+)==(\S+)", output, re.MULTILINE))

    def satisfied(self, lines: "list[str]") -> bool:
        arguments = ["--dry-run", "--no-deps", "--no-index", "-r", self._file("offered", map(bare, lines))]
        return self._uv(Indexes({}, []), arguments, {}, trial=True)[0] == 0

    def _uv(
        self, indexes: Indexes, arguments: "list[str]", variables: "dict[str, dict[str, str]]", trial: bool = False
    ) -> "tuple[int, str]":
        config = []
        for name, values in {**self.method.build_variables, **variables}.items():
            config.append(f"[extra-build-variables.{json.dumps(name or 'unnamed')}]")
            config += [f"{json.dumps(key)} = {json.dumps(value)}" for key, value in values.items()]
        argv = [self.tools.uv, "pip", "install", "--python", self.python]
        argv += ["--config-file", self._file("uv.toml", config), "--color=never", "--no-progress"]
        environment = {**self._environment, **variables_for_uv(self._settings)}
        environment.update(
            UV_LINK_MODE=self.tools.link_mode, UV_INDEX_STRATEGY=indexes.strategy(self.method.index_strategy)
        )
        if trial:
            environment.update(UV_HTTP_RETRIES="0", UV_HTTP_TIMEOUT="10")
        with dists.shown_to_uv(self.below, self.site):
            return _run([*argv, *arguments], environment, quiet=trial)

    def _pip(
        self, arguments: "list[str]", variables: "dict[str, dict[str, str]]", lines: "list[str]"
    ) -> "tuple[int, str]":
        environment = dict(self._environment)
        for line in lines:
            environment.update(variables.get(name_of(line), {}))
        argv = [self.python, "-I", "-m", "pip", "install", "--no-compile", *arguments]
        return _run([*argv, *self.method.pip_arguments], environment, quiet=False)

    def _file(self, name: str, lines: "Iterable[str]") -> str:
        path = self.tools.work / (name if "." in name else name + ".txt")
        text = "".join(line + "\n" for line in lines)
        path.write_text(dists.as_shown(text, self.below.values()) if self.with_uv else text, "utf-8")
        return str(path)

    def fall_back_to_pip(self, plan: Plan, refusal: Refused) -> bool:
        """Whether pip is worth a try. It is then used from here on."""
        hopeless = refusal.hint or re.search(
            "not found in the (package registry|provided)|Hash mismatch", refusal.output
        )
        if hopeless or not self.with_uv or self.method.installer != "auto":
            return False
        indexes = self.indexes(plan)
        if indexes.values["extra-index-url"] and indexes.strategy(self.method.index_strategy) == "first-index":
            say("pip is not tried, since it would let a public package replace a private one; see packages.installer")
            return False
        say("uv did not take the list; trying pip")
        self.with_uv = False
        return True


def _cache_is_damaged(output: str) -> bool:
    cache = os.path.basename(os.environ.get("UV_CACHE_DIR", ""))
    named = cache and re.search(re.escape(cache) + "/(archive|wheels|simple)-v", output)
    return bool(named) and not re.search("Failed to (download and )?build|No space left", output)


def _local_arguments(line: str) -> "list[str]":
    return ["-e", line[3:]] if line.startswith("-e ") else [line]


def _run(argv: "list[str]", environment: "dict[str, str]", quiet: bool) -> "tuple[int, str]":
    output = []
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            output.append(line)
            if not quiet and not line.startswith(_UNSAID):
                os.write(2, line)
    return process.returncode, b"".join(output).decode(errors="replace")


def _failure(tool: str, output: str) -> Failure:
    if _NETWORK.search(output):
        message = f"{tool} could not get the packages; its output is above"
        return NetworkFailure(message, "check the network, the index's address and its login, then retry the task")
    hint = ""
    if "--index-strategy" in output:
        hint = (
            "a package comes from the first index that has its name; "
            'if all the indexes are trusted, set packages.index_strategy = "unsafe-best-match" for the queue'
        )
    return Refused(f"{tool} could not install the packages; its output is above", hint, output)


def find_uv() -> str:
    """Empty if there is none, or if it does not run on this system's C library."""
    path = shutil.which(os.environ.get("TASK_AGENT_UV") or "uv") or ""
    try:
        subprocess.run([path, "--version"], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return path
