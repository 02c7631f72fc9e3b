"""Running uv or pip on one virtual environment."""

import json
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Dict

from .. import dists
from ..protocol import InstallError, InstallOptions, Interpreter, NetworkError, Plan, bare, name_of, say
from ..tools import InstallTools, run_tool
from .indexes import Indexes, pip_settings, variables_for_uv

_NETWORK = re.compile(
    r"Failed to fetch|error sending request|Request failed after|Git operation failed|could not be queried"
    r"|40[13] (Unauthorized|Forbidden)|Retrying \(Retry|Could not fetch URL|Max retries exceeded|ReadTimeoutError"
    r"|too many 5\d\d error|No space left on device"
)
_FOREIGN = ("PYTHONPATH", "PYTHONHOME", "PIP_TARGET", "PIP_PREFIX", "UV_SYSTEM_PYTHON", "UV_NO_CONFIG", "UV_EXACT")
_OLDEST_FOR_UV = (3, 8)
Variables = Dict[str, Dict[str, str]]  # for the build of each package, by its name


class ListRefused(InstallError):
    """The installer did not take the list."""

    def __init__(self, message: str, hint: str, output: str) -> None:
        super().__init__(message, hint)
        self.output = output


class Installer:
    def __init__(
        self, root: "Path | None", python: Interpreter, below: "list[str]", method: InstallOptions, tools: InstallTools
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
        return Indexes(self._settings, plan.options, self.tools.uv)

    def install(self, plan: Plan, lines: "list[str]", variables: "Variables | None" = None) -> None:
        """With `variables`, they are built without isolation. Those are also part of uv's key for the wheel."""
        if not lines:
            return
        indexes = self.indexes(plan)
        # Named in a file, a folder would get the wheel that uv built from it before its code was edited.
        arguments = [word for line in lines if line in plan.local for word in _local_arguments(bare(line))]
        arguments += indexes.arguments(self.with_uv)
        if variables is not None:
            arguments.append("--no-build-isolation")
        install = self._install_with_uv if self.with_uv else self._install_with_pip
        code, output = install(plan, lines, indexes, arguments, variables or {})
        if code:
            raise _failure("uv" if self.with_uv else "pip", output)

    def _install_with_uv(
        self, plan: Plan, lines: "list[str]", indexes: Indexes, arguments: "list[str]", variables: Variables
    ) -> "tuple[int, str]":
        pins = [bare(line) for line in plan.lines if plan.complete and re.match(r"[^;]+(==| @ )", line)]
        arguments += self._listed("requirement", indexes.lines() + [line for line in lines if line not in plan.local])
        arguments += self._listed("constraint", plan.constraints + plan.hints)
        arguments += self._listed("overrides", pins + plan.overrides) + self._listed("excludes", plan.dropped)
        arguments += self.method.uv_arguments
        # Variables go by name, so a wheel from a bare URL could not be told from one built against other versions.
        if "" in variables:
            arguments.append("--no-cache")
        code, output = self._uv(indexes, arguments, variables)
        if code and _cache_is_damaged(output):
            say("uv's cache is damaged; emptying it")
            run_tool([self.tools.uv, "cache", "clean", "--no-config", "--force"], self._environment, quiet=True)
            return self._uv(indexes, arguments, variables)
        return code, output

    def _install_with_pip(
        self, plan: Plan, lines: "list[str]", indexes: Indexes, arguments: "list[str]", variables: Variables
    ) -> "tuple[int, str]":
        listed = [line for line in lines if line not in plan.local]
        hashed = [line for line in listed if "--hash" in line]
        if hashed and hashed != lines:  # one makes pip ask for all, so these go first and by themselves
            alone = ["--no-deps", *indexes.arguments(uv=False)]
            code, output = self._install_with_pip(plan, hashed, indexes, alone, variables)
            if code:
                return code, output
            listed = [re.sub(r" --hash=\S+", "", line) for line in listed]
        arguments += self._listed("requirement", indexes.lines() + listed)
        arguments += self._listed("constraint", [*map(bare, plan.constraints), *plan.hints])
        environment, variables = dict(self._environment), {**self.method.build_variables, **variables}
        for line in lines:
            environment.update(variables.get(name_of(line), {}))
        argv = [self.python, "-I", "-m", "pip", "install", "--no-compile", *arguments, *self.method.pip_arguments]
        return run_tool(argv, environment, quiet=False)

    def offered(self, plan: Plan, lines: "list[str]", page: str = "") -> "dict[str, str] | None":
        """The versions that uv would install, from `page` alone if given. None if one cannot be had."""
        indexes = Indexes({}, ["--no-index", "--find-links " + page]) if page else self.indexes(plan)
        arguments = ["--dry-run", "--no-deps", "--reinstall", *self.indexes(plan).arguments(uv=True)]
        arguments += self._listed("requirement", [*indexes.lines(), *map(bare, lines)])
        arguments += self._listed("constraint", list(map(bare, plan.constraints)))
        code, output = self._uv(indexes, arguments, {}, trial=True)
        if code and "error sending request" in output:
            raise NetworkError(f"{page or 'a package index'} cannot be reached")
        return None if code else dict(re.findall(r"^ \+ (\S+)==(\S+)", output, re.MULTILINE))

    def satisfied(self, lines: "list[str]") -> bool:
        arguments = ["--dry-run", "--no-deps", "--no-index", *self._listed("requirement", list(map(bare, lines)))]
        return self._uv(Indexes({}, []), arguments, {}, trial=True)[0] == 0

    def _uv(
        self, indexes: Indexes, arguments: "list[str]", variables: Variables, trial: bool = False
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
            return run_tool([*argv, *arguments], environment, quiet=trial)

    def _listed(self, option: str, lines: "list[str]") -> "list[str]":
        """The arguments that hand these lines over in a file."""
        return [f"--{option}", self._file(f"{option}.txt", lines)] if lines else []

    def _file(self, name: str, lines: "list[str]") -> str:
        path = self.tools.work / name
        text = "".join(line + "\n" for line in lines)
        path.write_text(dists.as_shown(text, self.below.values()) if self.with_uv else text, "utf-8")
        return str(path)

    def fall_back_to_pip(self, plan: Plan, refusal: ListRefused) -> bool:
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


def _failure(tool: str, output: str) -> InstallError:
    if _NETWORK.search(output):
        message = f"{tool} could not get the packages; its output is above"
        return NetworkError(message, "check the network, the index's address and its login, then retry the task")
    hint = ""
    if "--index-strategy" in output:
        hint = (
            "a package comes from the first index that has its name; "
            'if all the indexes are trusted, set packages.index_strategy = "unsafe-best-match" for the queue'
        )
    return ListRefused(f"{tool} could not install the packages; its output is above", hint, output)
