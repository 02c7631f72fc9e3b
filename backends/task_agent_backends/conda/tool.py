"""micromamba, mamba or conda, which take the same arguments for all that is needed here."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from task_agent.backend import PrepareFailed
from task_agent.backend.setup import Setup
from task_agent.envs.install.program import IndexUnreachable, downloads_in
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.model.secrets import secrets_in
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import remove_tree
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


class _Broken(PrepareFailed):
    """The failure names a file in the package cache."""


def find_executable(options: CondaOptions, environment: Mapping[str, str]) -> str:
    """An absolute path."""
    path = os.pathsep.join([environment.get("PATH", os.defpath), *map(os.path.expanduser, _USUAL_FOLDERS)])
    names = [*_NAMES, *filter(None, map(environment.get, ("MAMBA_EXE", "CONDA_EXE")))]
    for name in [os.path.expanduser(options.executable)] if options.executable else names:
        if found := shutil.which(name, path=path):
            return os.path.abspath(found)
    missing = options.executable or "micromamba, mamba or conda"
    raise PrepareFailed(f"cannot find {missing}", "install one of the three, or give its path in conda.executable")


class CondaTool:
    def __init__(self, options: CondaOptions, setup: Setup, variables: Mapping[str, str] = {}) -> None:
        self._executable = find_executable(options, setup.environment)
        self._arguments = options.arguments
        self._variables = variables
        self._setup = setup

    def prefix_named(self, name: str) -> Path | None:
        if name in ("base", "root"):
            info = json.loads(self._ask("info"))
            return Path(info.get("root_prefix") or info["base environment"])
        known = map(Path, json.loads(self._ask("env", "list"))["envs"])
        named = sorted((path for path in known if path.name == name), key=lambda path: path.parent.name != "envs")
        return named[0] if named else None

    def create(
        self, prefix: Path, specs: Sequence[str], channels: Sequence[str], clone: Path | None = None
    ) -> Iterable[FileStamp]:
        """Make the environment, as a copy of `clone` if that is given. Return the stamps of the package cache."""
        packages = CacheEntry.of(self._setup.paths.cache, "packages", "conda")
        create = partial(self._create, prefix, specs, channels, clone, packages)
        # Not shared: two of these programs unpacking into one cache spoil it.
        with downloads_in(self._setup, packages, "another task's conda packages", shared=False) as downloads:
            had_cache = packages.path.exists()
            try:
                downloads.install(create)
            except _Broken:
                if not had_cache:
                    raise
                self._setup.say("conda's package cache may be damaged; trying again without it")
                remove_tree(packages.path)
                downloads.install(create)
            return downloads.stamps.values()

    def _create(
        self, prefix: Path, specs: Sequence[str], channels: Sequence[str], clone: Path | None, packages: CacheEntry
    ) -> None:
        remove_tree(prefix)
        env = {**self._setup.environment, **self._variables, "CONDA_PKGS_DIRS": str(packages.path)}
        env["CONDA_REGISTER_ENVS"] = "false"
        if certificates := env.get("SSL_CERT_FILE"):  # mamba would use only the ones that it came with
            env.setdefault("MAMBA_SSL_VERIFY", certificates)
        options = ["--yes", f"--prefix={prefix}", *self._arguments]
        if secrets := [*secrets_in(channels), *re.findall(r"/t/([\w-]+)/", " ".join(channels))]:
            self._setup.secret(*secrets)
            env["CONDA_CHANNELS"] = ",".join(channels)  # arguments are open to every user of the machine
        elif channels:
            options += ["--override-channels", *(f"--channel={channel}" for channel in channels)]
        if clone:
            self._run(["create", *options, f"--clone={clone}"], env, packages)
        if specs:
            self._run(["install" if clone else "create", *options, *specs], env, packages)
        seals.make_files_read_only(prefix)

    def _run(self, arguments: list[str], env: dict[str, str], packages: CacheEntry) -> None:
        result = self._setup.run([self._executable, *arguments], cwd=Path("/"), env=env, check=False)
        if not result.code:
            return
        name = os.path.basename(self._executable)
        if _NETWORK.search(result.output):
            hint = "check conda.channels, the channels in environment.yml, and this machine's proxy settings"
            raise IndexUnreachable(f"{name} cannot read a channel; its output is above", hint)
        if _UNSOLVABLE.search(result.output):
            hint = "loosen the versions, or add the channel that has them to conda.channels"
            raise Unsolvable(f"{name} cannot satisfy the conda packages; its output is above", hint)
        failure = _Broken if str(packages.path) in result.output else PrepareFailed
        raise failure(f"{name} exited with code {result.code}; its output is above")

    def _ask(self, *arguments: str) -> bytes:
        return self._setup.run([self._executable, *arguments, "--json"], capture=True, quiet=True).stdout
