"""One task's plans on one interpreter: the key of their base, and the calls that fill base and layer."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from task_agent.backend import Job
from task_agent.envs import machine
from task_agent.envs.cache import bases
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.install import bytecode
from task_agent.envs.install.interpreter import FoundInterpreter
from task_agent.envs.install.program import IndexUnreachable, PortableProgram, downloads_in, program, spare_pip
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan import git as git_requirements
from task_agent.envs.plan import packages as planning
from task_agent.envs.plan.packages import PlanSet
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.envs.portable.protocol import BaseManifest, Plan
from task_agent.node.cache.entries import CacheEntry

_BUILD_VARIABLES = re.compile(
    r"CC|CXX|(C|CPP|CXX|LD)FLAGS|CMAKE_ARGS|CUDA_HOME|TORCH_CUDA_ARCH_LIST|FORCE_CUDA"
    r"|(HOROVOD|FLASH_ATTENTION|APEX|DS_BUILD)_.*"
)
_INSTALLER_VARIABLES = re.compile(r"(PIP|UV)_(?!CACHE_DIR|.*TIMEOUT|DISABLE_PIP|NO_CACHE|PYTHON).*")
# uv would put such a URL's login into git's command line, and hardly any server still speaks git://.
_NOT_FOR_UV = re.compile(r"https?://[^/]*@|git://")
_MANIFEST = "manifest.json"


class EnvironmentBuilder:
    def __init__(
        self, job: Job, runner: ContainerRunner | None, found: FoundInterpreter, planned: PlanSet, gpus: bool
    ) -> None:
        self._job, self._runner, self._found, self._planned = job, runner, found, planned
        self._python = found.python
        self._method = planning.method(job, gpus and not planned.empty)
        if runner:
            self._method = self._method._replace(defaults=machine.index_settings(job.setup.environment, folders=True))
        self._variables = job.environment if runner else job.setup.environment
        self._build_variables = self._matching(_BUILD_VARIABLES)
        # Wheels that were built from source fit only the system and the variables that they were built with.
        self._cache = CacheEntry.of(
            job.setup.paths.cache, "uv", cache_key(runner and runner.identity, self._build_variables)
        )
        first, *reserve = planned.plans
        present = found.python.packages if found.own_packages else []
        self.plans = [git_requirements.with_commits(job, first, present), *reserve]

    def base(self, heading: str) -> tuple[bases.Base, BaseManifest]:
        job, site = self._job, self._python.site

        def build(path: Path) -> list[FileStamp]:
            job.setup.say(f"{heading}: building the environment")
            path.mkdir()
            with downloads_in(job.setup, self._cache, "the package cache", shared=True) as downloads:
                built = downloads.install(lambda: self._fill_base(path))
            (path / _MANIFEST).write_bytes(msgspec.json.encode(built))
            return [*downloads.stamps.values(), *bytecode.borrow(path, site)]

        refresh_s = job.queue.packages.refresh_s if self._planned.moves else None
        base = bases.obtain(job.setup, "envs", self._key(), build, refresh_s)
        if base.reused:
            job.setup.say(f"{heading}: reusing the environment")
        return base, msgspec.json.decode((base.path / _MANIFEST).read_bytes(), type=BaseManifest)

    def fill_layer(self, layer: Path, base: Path, plan: Plan) -> None:
        self._job.setup.say(f"installing the repository's own packages: {', '.join(plan.for_layer)}")
        below = [str(base / self._python.site), *(self._python.sites if self._found.own_packages else [])]
        with (
            program(self._job, self._runner) as run,
            downloads_in(self._job.setup, self._cache, "the package cache", shared=True) as downloads,
        ):
            orders = {"plan": plan, "below": below}
            downloads.install_quickly(
                lambda: self._install(run, "local", layer, orders, [Mount(base)]), builds=len(plan.for_layer)
            )

    def _key(self) -> str:
        place = self._runner and self._runner.identity, self._found.identity
        if self._planned.empty:
            return cache_key(place)
        pip = {} if self._runner else machine.own_settings(self._variables, self._python.prefix)
        digests = [planning.local_digests(self._job, plan) for plan in self.plans]
        variables = self._build_variables | self._matching(_INSTALLER_VARIABLES)
        files = map(Path, f"{pip.get('constraint', '')} {variables.get('UV_CONSTRAINT', '')}".split())
        constraints = [file.read_bytes() for file in files if os.path.isfile(file) and os.access(file, os.R_OK)]
        return cache_key(place, self.plans, digests, self._method, variables, pip, constraints)

    def _fill_base(self, path: Path) -> BaseManifest:
        """uv's own git keeps the wheels that it builds. Ours knows other ways in, and says what it has tried."""
        urls, pip = git_requirements.urls(self.plans), spare_pip()

        def fill(run: PortableProgram, plans: list[Plan], origins: dict[str, str]) -> BaseManifest:
            orders = {"plans": plans, "origins": origins, "on_own_packages": self._found.own_packages}
            # No hard link leads from one of a container's mounts to another.
            orders |= {"spare_pip": str(pip or ""), "link_mode": "copy" if self._runner else "hardlink"}
            built = self._install(run, "base", path, orders, [Mount(pip)] if pip else [])
            seals.make_files_read_only(path)
            return msgspec.convert(built, BaseManifest)

        with program(self._job, self._runner) as run:
            if not (self._runner or any(map(_NOT_FOR_UV.match, urls))):
                try:
                    return fill(run, self.plans, {})
                except IndexUnreachable:
                    if not urls:
                        raise
            return fill(run, *git_requirements.checked_out(self._job, self.plans, run.folder))

    def _install(self, run: PortableProgram, verb: str, root: Path, orders: dict[str, Any], mounts: list[Mount]) -> Any:
        job, cache = self._job, self._cache
        variables = {"TASK_AGENT_PYTHON": self._python.executable, "UV_CACHE_DIR": str(cache.path)}
        variables["PIP_CACHE_DIR"] = str(cache.path / "pip")
        writable = [Mount(path, True) for path in (root, job.root, cache.path)]
        mounts = [*mounts, *self._found.mounts(job), *writable, *self._wheel_folders()]
        orders = {**orders, "root": str(root), "code": str(job.root), "python": self._python, "method": self._method}
        return run.call(verb, orders, variables, mounts)

    def _wheel_folders(self) -> list[Mount]:
        """Those of the queue and the machine. A task's own list cannot have a folder mounted."""
        places = [option.partition(" ")[2] for option in planning.queue_options(self._job)]
        places += [place for key in ("index-url", "find-links") for place in self._method.defaults.get(key, "").split()]
        paths = {Path(unquote(place.removeprefix("file://"))) for place in places}
        return [Mount(path) for path in sorted(paths) if path.is_absolute() and path.exists()]

    def _matching(self, names: re.Pattern[str]) -> dict[str, str]:
        return {name: value for name, value in self._variables.items() if names.fullmatch(name)}
