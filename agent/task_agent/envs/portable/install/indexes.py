"""Decide where packages come from: the machine's pip settings, which uv does not read, and the plan's options."""

import configparser
import os
import re
import sys
from functools import lru_cache
from pathlib import Path
from typing import Mapping

from ..lines import without_login
from ..protocol import InstallError
from ..tools import run_tool

TORCH_INDEX = re.compile(r"/whl/((nightly|test)/)?(cpu|cu\d+|rocm[\d.]+|xpu)/?$")
_LISTS = ("extra-index-url", "find-links", "trusted-host", "no-binary", "only-binary", "constraint")
_SWITCHES = ("no-index", "pre")
_VARIABLES = {
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
    "timeout": ["UV_HTTP_TIMEOUT"],
    "default-timeout": ["UV_HTTP_TIMEOUT"],
    "retries": ["UV_HTTP_RETRIES"],
}


def pip_settings(environment: "Mapping[str, str]", prefix: str) -> "dict[str, str]":
    """Return the settings that `pip install` would use, from its configuration files and PIP_* variables."""
    home, chosen = environment.get("HOME", ""), environment.get("PIP_CONFIG_FILE", "")
    files = [f"{folder}/pip/pip.conf" for folder in (environment.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files.append("/etc/pip.conf")
    if not os.path.exists(chosen):
        files += [f"{home}/.pip/pip.conf", (environment.get("XDG_CONFIG_HOME") or f"{home}/.config") + "/pip/pip.conf"]
    parser = configparser.RawConfigParser()
    try:
        parser.read([] if chosen == os.devnull else [*files, f"{prefix}/pip.conf", chosen], "utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        raise InstallError(f"pip's configuration cannot be read: {error}", "correct that file") from error
    items = [item for section in ("global", "install") if parser.has_section(section) for item in parser.items(section)]
    items += [(name[4:], value) for name, value in environment.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in items if value}


def variables_for_uv(settings: "dict[str, str]") -> "dict[str, str]":
    """Translate pip's network settings into the variables that uv reads."""
    variables = {name: settings[key] for key, names in _VARIABLES.items() if key in settings for name in names}
    if "UV_HTTP_TIMEOUT" in variables:
        variables["UV_HTTP_TIMEOUT"] = variables["UV_HTTP_TIMEOUT"].partition(".")[0]  # pip takes fractions
    return variables


@lru_cache(maxsize=None)
def default_index(uv: str) -> str:
    """Return the index that is used when none is named. uv writes it at the head of an empty list."""
    argv = [uv, "pip", "compile", "--emit-index-url", "--offline", "--no-config", "--no-cache", "-p", sys.executable]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    code, output = run_tool([*argv, os.devnull], environment, quiet=True)
    found = re.search(r"(?m)^--index-url (\S+)", output)
    if code or not found:
        raise InstallError(f"uv does not say which index is its default: {output}", "check that uv runs here")
    return found.group(1).rstrip("/")


class Indexes:
    """The indexes of one installation: pip's settings, overridden by the plan's options."""

    def __init__(self, settings: "dict[str, str]", options: "list[str]", uv: "str | None" = None) -> None:
        self.values = {key: settings.get(key, "").split() for key in _LISTS}
        self.switches = {key for key in _SWITCHES if settings.get(key, "").lower() in ("1", "true", "yes", "on")}
        self._uv = uv
        self.main = settings.get("index-url")  # None for the default
        self.plan_has_extras = False  # extra indexes of its own, other than PyTorch's
        for option in options:
            key, _, value = option[2:].partition(" ")
            if key == "index-url":
                if without_login(self.main or "").rstrip("/") != value.rstrip("/"):  # else its login would be lost
                    self.main = value
            elif key in _LISTS:
                self.values[key].append(value)
                self.plan_has_extras |= key == "extra-index-url" and not TORCH_INDEX.search(value)
            else:
                self.switches.add(key)
        if "no-index" in self.switches:
            self.values["extra-index-url"] = []

    @property
    def public(self) -> bool:
        """Whether the main index is the public one, which suggests that the site reaches the internet."""
        if "no-index" in self.switches:
            return False
        return not self.main or bool(self._uv and self.main.rstrip("/") == default_index(self._uv))

    @property
    def torch(self) -> "list[str]":
        """The extra indexes that are PyTorch's."""
        return list(filter(TORCH_INDEX.search, self.values["extra-index-url"]))

    def strategy(self, configured: str) -> str:
        """Return uv's index strategy for the setting `packages.index_strategy`.

        The indexes of pip.conf are written for pip, which goes on to the next one when a version is missing.
        """
        if configured != "auto":
            return configured
        return "first-index" if self.plan_has_extras else "unsafe-first-match"

    def lines(self) -> "list[str]":
        """Return the options that go into a requirements file, so that no password is in a command line."""
        main, extras = self.main, self.values["extra-index-url"]
        if self.torch and self._uv:
            # The first index with a name wins, and PyTorch's holds old copies of common packages: it goes last.
            others = [url for url in extras if url not in self.torch]
            extras, main = [*others, main or default_index(self._uv), *self.torch[:-1]], self.torch[-1]
        lines = [f"--extra-index-url {url}" for url in extras]
        if main:
            lines.append(f"--index-url {main}")
        if "no-index" in self.switches:
            lines = ["--no-index"]
        for link in map(os.path.expanduser, self.values["find-links"]):
            if "://" in link:
                lines.append(f"--find-links {link}")
            elif os.path.exists(link):  # pip skips a missing folder, and uv does not
                lines.append("--find-links " + Path(os.path.abspath(link)).as_uri())
        for key in ("no-binary", "only-binary"):
            lines += [f"--{key} {name}" for value in self.values[key] for name in value.split(",")]
        return lines

    def arguments(self, uv: bool) -> "list[str]":
        """Return the options that go on the command line of uv, or of pip."""
        arguments = [f"--trusted-host={host}" for host in self.values["trusted-host"]]
        arguments += [f"--constraint={path}" for path in self.values["constraint"]]
        if "pre" in self.switches:
            arguments.append("--prerelease=allow" if uv else "--pre")
        return arguments
