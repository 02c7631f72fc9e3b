"""Run uv or pip on one virtual environment."""

import json
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Dict

from .. import dists
from ..lines import name_of, without_options
from ..protocol import InstallError, InstallOptions, Interpreter, NetworkError, Plan, say
from ..tools import InstallTools, run_tool
from .indexes import Indexes, pip_settings, variables_for_uv

_NETWORK = re.compile(
    r"Failed to fetch|error sending request|Request failed after|Git operation failed|could not be queried"
    r"|40[13] (Unauthorized|Forbidden)|Retrying \(Retry|Could not fetch URL|Max retries exceeded|ReadTimeoutError"
    r"|too many 5\d\d error|No space left on device"
)
_PIP_FAILS_TOO = re.compile("not found in the (package registry|provided)|Hash mismatch")
_IGNORED_VARIABLES = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PIP_TARGET",
    "PIP_PREFIX",
    "UV_SYSTEM_PYTHON",
    "UV_NO_CONFIG",
    "UV_EXACT",
)
_OLDEST_FOR_UV = (3, 8)
BuildVariables = Dict[str, Dict[str, str]]  # for the build of each package, by its name


class ListRefused(InstallError):
    """The installer rejected the list, for another reason than the network. `output` is what it printed."""

    def __init__(self, message: str, hint: "str | None", output: str = "") -> None:
        super().__init__(message, hint)
        self.output = output


class Installer:
    """Installs requirement lines with uv where possible, and otherwise with pip."""

    def __init__(
        self,
        root: "Path | None",
        python: Interpreter,
        options: InstallOptions,
        tools: InstallTools,
        base: "Path | None" = None,
    ) -> None:
        """Prepare to install at `root`. With None, the packages go into the running interpreter's own folders.

        If `root` is a layer, `base` is its base, whose packages count as installed.
        """
        self.python = f"{root}/bin/python" if root else sys.executable
        self.site = root / python.site if root else Path(sysconfig.get_path("purelib"))
        self.options, self.tools = options, tools
        own_sites = python.sites if options.on_own_packages else []
        self.below = dists.installed([base / python.site, *own_sites] if base else own_sites)
        own = pip_settings(os.environ, python.prefix)
        defaults = {} if {"index-url", "no-index"} & set(own) else options.pip_defaults
        self._settings = {**defaults, **own}
        self._environment = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
        self._environment.update(PATH=os.pathsep.join([os.path.dirname(self.python), *os.get_exec_path()]))
        self._environment.update(PIP_USER="0", PIP_NO_INPUT="1", PIP_DISABLE_PIP_VERSION_CHECK="1")
        self._environment.update({"PIP_" + key.upper().replace("-", "_"): self._settings[key] for key in defaults})
        wants_pip = options.installer == "pip" or (
            options.installer == "auto" and (options.pip_arguments or sys.version_info < _OLDEST_FOR_UV)
        )
        self.with_uv = bool(tools.uv) and not wants_pip

    @property
    def _uv_path(self) -> str:
        assert self.tools.uv
        return self.tools.uv

    def indexes(self, plan: Plan) -> Indexes:
        return Indexes(self._settings, plan.options, self.tools.uv)

    def install(self, plan: Plan, lines: "list[str]", variables: "BuildVariables | None" = None) -> None:
        """Install `lines`, with the plan's indexes and constraints. Raise ListRefused or NetworkError on failure.

        If `variables` is given, even empty, they are built without isolation. uv builds a wheel again if those change.
        """
        if not lines:
            return
        indexes = self.indexes(plan)
        # Named in a file, a folder would get the wheel that uv built from it before its code was edited.
        arguments = [word for line in lines if line in plan.local for word in _local_arguments(without_options(line))]
        arguments += indexes.arguments(self.with_uv)
        if variables is not None:
            arguments.append("--no-build-isolation")
        install = self._install_with_uv if self.with_uv else self._install_with_pip
        code, output = install(plan, lines, indexes, arguments, variables or {})
        if code:
            raise _error_from("uv" if self.with_uv else "pip", output)

    def _install_with_uv(
        self, plan: Plan, lines: "list[str]", indexes: Indexes, arguments: "list[str]", variables: BuildVariables
    ) -> "tuple[int, str]":
        pins = [without_options(line) for line in plan.lines if plan.complete and re.match(r"[^;]+(==| @ )", line)]
        listed = [line for line in lines if line not in plan.local]
        arguments += self._as_file_option("requirement", indexes.lines() + listed)
        arguments += self._as_file_option("constraint", plan.constraints + plan.hints)
        arguments += self._as_file_option("overrides", pins + plan.overrides)
        arguments += self._as_file_option("excludes", plan.dropped)
        arguments += self.options.uv_arguments
        # Variables go by name, so a wheel from a bare URL could not be told from one built against other versions.
        if not all(variables):
            arguments.append("--no-cache")
        code, output = self._run_uv(indexes, arguments, variables)
        if code and _cache_is_damaged(output):
            say("uv's cache is damaged; emptying it")
            run_tool([self._uv_path, "cache", "clean", "--no-config", "--force"], self._environment, quiet=True)
            return self._run_uv(indexes, arguments, variables)
        return code, output

    def _install_with_pip(
        self, plan: Plan, lines: "list[str]", indexes: Indexes, arguments: "list[str]", variables: BuildVariables
    ) -> "tuple[int, str]":
        listed = [line for line in lines if line not in plan.local]
        hashed = [line for line in listed if "--hash" in line]
        if hashed and hashed != lines:  # one makes pip ask for all, so these go first and by themselves
            hashed_arguments = ["--no-deps", *indexes.arguments(uv=False)]
            code, output = self._install_with_pip(plan, hashed, indexes, hashed_arguments, variables)
            if code:
                return code, output
            listed = [re.sub(r" --hash=\S+", "", line) for line in listed]
        arguments += self._as_file_option("requirement", indexes.lines() + listed)
        arguments += self._as_file_option("constraint", [*map(without_options, plan.constraints), *plan.hints])
        environment, variables = dict(self._environment), {**self.options.build_variables, **variables}
        for line in lines:
            environment.update(variables.get(name_of(line), {}))
        argv = [self.python, "-I", "-m", "pip", "install", "--no-compile", *arguments, *self.options.pip_arguments]
        return run_tool(argv, environment, quiet=False)

    def offered(self, plan: Plan, lines: "list[str]", page: "str | None" = None) -> "dict[str, str] | None":
        """Return the versions that uv would install for `lines`, by name, or None if one of them cannot be had.

        If `page` is given, only the files that it links to are considered.
        """
        indexes = Indexes({}, ["--no-index", "--find-links " + page]) if page else self.indexes(plan)
        arguments = ["--dry-run", "--no-deps", "--reinstall", *self.indexes(plan).arguments(uv=True)]
        arguments += self._as_file_option("requirement", [*indexes.lines(), *map(without_options, lines)])
        arguments += self._as_file_option("constraint", list(map(without_options, plan.constraints)))
        code, output = self._run_uv(indexes, arguments, {}, dry_run=True)
        if code and "error sending request" in output:
            raise NetworkError(f"{page or 'a package index'} cannot be reached")
        return None if code else dict(re.findall(r"^ \+ (\S+)==(\S+)", output, re.MULTILINE))

    def satisfied(self, lines: "list[str]") -> bool:
        """Return whether what is installed already meets `lines`."""
        arguments = ["--dry-run", "--no-deps", "--no-index"]
        arguments += self._as_file_option("requirement", list(map(without_options, lines)))
        return self._run_uv(Indexes({}, []), arguments, {}, dry_run=True)[0] == 0

    def _run_uv(
        self, indexes: Indexes, arguments: "list[str]", variables: BuildVariables, dry_run: bool = False
    ) -> "tuple[int, str]":
        config = []
        for name, values in {**self.options.build_variables, **variables}.items():
            config.append(f"[extra-build-variables.{json.dumps(name or 'unnamed')}]")
            config += [f"{json.dumps(key)} = {json.dumps(value)}" for key, value in values.items()]
        argv = [self._uv_path, "pip", "install", "--python", self.python]
        argv += ["--config-file", self._write_file("uv.toml", config), "--color=never", "--no-progress"]
        environment = {**self._environment, **variables_for_uv(self._settings)}
        environment.update(
            UV_LINK_MODE=self.tools.link_mode, UV_INDEX_STRATEGY=indexes.strategy(self.options.index_strategy)
        )
        if dry_run:
            environment.update(UV_HTTP_RETRIES="0", UV_HTTP_TIMEOUT="10")
        with dists.stand_ins_for_uv(self.below, self.site):
            return run_tool([*argv, *arguments], environment, quiet=dry_run)

    def _as_file_option(self, option: str, lines: "list[str]") -> "list[str]":
        """Write the lines to a file, and return the arguments that pass it as `--OPTION`."""
        return [f"--{option}", self._write_file(f"{option}.txt", lines)] if lines else []

    def _write_file(self, name: str, lines: "list[str]") -> str:
        path = self.tools.work / name
        text = "".join(line + "\n" for line in lines)
        path.write_text(dists.with_versions_for_uv(text, self.below.values()) if self.with_uv else text, "utf-8")
        return str(path)

    def fall_back_to_pip(self, plan: Plan, refusal: ListRefused) -> bool:
        """Switch to pip if it may succeed where uv has refused. Return whether it did switch."""
        hopeless = refusal.hint or _PIP_FAILS_TOO.search(refusal.output)
        if hopeless or not self.with_uv or self.options.installer != "auto":
            return False
        indexes = self.indexes(plan)
        if indexes.values["extra-index-url"] and indexes.strategy(self.options.index_strategy) == "first-index":
            say("pip is not tried, since it would let a public package replace a private one; see packages.installer")
            return False
        say("uv did not take the list; trying pip")
        self.with_uv = False
        return True


def _cache_is_damaged(output: str) -> bool:
    """Return whether uv's output blames a file in its cache."""
    cache = os.path.basename(os.environ.get("UV_CACHE_DIR", ""))
    named = cache and re.search(re.escape(cache) + "/(archive|wheels|simple)-v", output)
    return bool(named) and not re.search("Failed to (download and )?build|No space left", output)


def _local_arguments(line: str) -> "list[str]":
    return ["-e", line[3:]] if line.startswith("-e ") else [line]


def _error_from(tool: str, output: str) -> InstallError:
    if _NETWORK.search(output):
        message = f"{tool} could not get the packages; its output is above"
        return NetworkError(message, "check the network, the index's address and its login, then retry the task")
    hint = None
    if "--index-strategy" in output:
        hint = (
            "a package comes from the first index that has its name; "
            'if all the indexes are trusted, set packages.index_strategy = "unsafe-best-match" for the queue'
        )
    return ListRefused(f"{tool} could not install the packages; its output is above", hint, output)
