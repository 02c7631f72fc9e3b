"""Run micromamba, mamba or conda. They take the same arguments for all that is needed here."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from task_agent import envs
from task_agent.backend import PrepareFailed, Setup, remove_tree, secrets_in
from task_agent_backends.conda.options import CondaOptions

_NAMES = ("micromamba", "mamba", "conda")
# A service's PATH has none of the places where their installers put them.
_USUAL_FOLDERS = ("~/.local/bin", "~/miniforge3/bin", "~/miniconda3/bin", "~/anaconda3/bin", "/opt/conda/bin")
# mamba also warns of files that a sound channel need not have: a 404, or error 37 for a local one.
_NETWORK = re.compile(
    r"CondaHTTPError|CondaSSLError|ProxyError|Unavailable\w*Channel"
    r"|noarch not loaded|Download error \((?!37\))|(response|status): (5\d\d|401|429)"
)
_UNSOLVABLE = re.compile(r"Could not solve|PackagesNotFound|Unsatisfiable|ResolvePackageNotFound")


class Unsolvable(PrepareFailed):
    """The channels answered, and do not have what the list asks for."""


def find_executable(options: CondaOptions, environment: Mapping[str, str]) -> str:
    """Return the absolute path of the configured program, or of the first of the three that is found."""
    path = os.pathsep.join([environment.get("PATH", os.defpath), *map(os.path.expanduser, _USUAL_FOLDERS)])
    names = [*_NAMES, *filter(None, map(environment.get, ("MAMBA_EXE", "CONDA_EXE")))]
    for name in [os.path.expanduser(options.executable)] if options.executable else names:
        found = shutil.which(name, path=path)
        if found:
            return os.path.abspath(found)
    missing = options.executable or "micromamba, mamba or conda"
    raise PrepareFailed(f"cannot find {missing}", "install one of the three, or give its path in conda.executable")


class CondaTool:
    """Runs the program for one attempt, with `variables` added to its environment."""

    def __init__(self, options: CondaOptions, setup: Setup, variables: Mapping[str, str] = {}) -> None:
        self._executable = find_executable(options, setup.environment)
        self._arguments = options.arguments
        self._variables = variables
        self._setup = setup

    def prefix_named(self, name: str) -> Path | None:
        """Return the path of the user's environment with this name, if there is one."""
        if name in ("base", "root"):
            info = json.loads(self._ask("info"))
            return Path(info.get("root_prefix") or info["base environment"])
        known = map(Path, json.loads(self._ask("env", "list"))["envs"])
        named = sorted((path for path in known if path.name == name), key=lambda path: path.parent.name != "envs")
        return named[0] if named else None

    def create(self, prefix: Path, wanted: envs.CondaList, package_cache: Path, clone: Path | None) -> None:
        """Make the environment at `prefix`, starting from a copy of `clone` if that is given."""
        specs, channels = wanted.specs, wanted.channels
        remove_tree(prefix)
        env = {**self._setup.environment, **self._variables, "CONDA_PKGS_DIRS": str(package_cache)}
        env["CONDA_REGISTER_ENVS"] = "false"
        if env.get("SSL_CERT_FILE"):  # mamba would use only the certificates that it came with
            env.setdefault("MAMBA_SSL_VERIFY", env["SSL_CERT_FILE"])
        options = ["--yes", f"--prefix={prefix}", *self._arguments]
        secrets = [*secrets_in(channels), *re.findall(r"/t/([\w-]+)/", " ".join(channels))]
        if secrets:
            self._setup.secret(*secrets)
            env["CONDA_CHANNELS"] = ",".join(channels)  # arguments are open to every user of the machine
        elif channels:
            options += ["--override-channels", *(f"--channel={channel}" for channel in channels)]
        if clone:
            self._run(["create", *options, f"--clone={clone}"], env, package_cache)
        if specs:
            self._run(["install" if clone else "create", *options, *specs], env, package_cache)

    def _run(self, arguments: list[str], env: dict[str, str], package_cache: Path) -> None:
        result = self._setup.run([self._executable, *arguments], cwd=Path("/"), env=env, check=False)
        if not result.code:
            return
        name = os.path.basename(self._executable)
        if _NETWORK.search(result.output):
            hint = "check conda.channels, the channels in environment.yml, and this machine's proxy settings"
            raise envs.IndexUnreachable(f"{name} cannot read a channel; its output is above", hint)
        if _UNSOLVABLE.search(result.output):
            hint = "loosen the versions, or add the channel that has them to conda.channels"
            raise Unsolvable(f"{name} cannot satisfy the conda packages; its output is above", hint)
        error_type = envs.DamagedDownloads if str(package_cache) in result.output else PrepareFailed
        raise error_type(f"{name} exited with code {result.code}; its output is above")

    def _ask(self, *arguments: str) -> bytes:
        return self._setup.run([self._executable, *arguments, "--json"], capture=True, quiet=True).stdout
