"""Install a task's packages: most into a base that is shared, and the repository's own into the attempt's layer."""

import importlib.util
import re
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from task_agent.backend import Job
from task_agent.envs import machine
from task_agent.envs.cache import integrity
from task_agent.envs.cache.bases import LocalBases
from task_agent.envs.cache.downloads import hold_downloads
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.errors import IndexUnreachable
from task_agent.envs.install import bytecode
from task_agent.envs.install.interpreter import FoundInterpreter
from task_agent.envs.install.program import PortableProgram, portable_program
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan import git
from task_agent.envs.plan.packages import PlanSet, install_options, local_digests, queue_index_lines
from task_agent.envs.portable.cache import keys, seals
from task_agent.envs.portable.cache.bases import Base, write_manifest
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.envs.portable.protocol import BaseManifest, BaseRequest, LayerRequest, Plan, from_json
from task_agent.node.cache.entries import CacheEntry

# uv would put such a URL's login into git's command line, and hardly any server still speaks git://.
_NOT_FOR_UV = re.compile(r"https?://[^/]*@|git://")


class EnvironmentBuilder:
    """Carries out one task's plans on one interpreter, through the portable program."""

    def __init__(
        self, job: Job, runner: ContainerRunner | None, found: FoundInterpreter, plan_set: PlanSet, gpus: bool
    ) -> None:
        self._job, self._runner, self._found, self._plan_set = job, runner, found, plan_set
        self._python = found.python
        pip_defaults = machine.index_settings(job.setup.environment, folders=True) if runner else {}
        self._options = install_options(job, gpus and not plan_set.empty, pip_defaults)
        self._image = runner.identity if runner else None
        self._variables = job.environment if runner else job.setup.environment
        downloads_key = cache_key(keys.download_cache_inputs(self._image, self._variables))
        self._downloads = CacheEntry.of(job.setup.paths.cache, "uv", downloads_key)
        first, *fallbacks = plan_set.plans
        installed = found.python.packages if found.own_packages else []
        self.plans = [git.pin_commits(job, first, installed), *fallbacks]

    def obtain_base(self, heading: str) -> Base:
        """Find or build the base, and log which after `heading`."""
        setup = self._job.setup

        def build(path: Path) -> list[FileStamp]:
            setup.say(f"{heading}: building the environment")
            path.mkdir()
            with hold_downloads(setup, self._downloads, "the package cache", shared=True) as downloads:
                manifest = downloads.install(lambda: self._fill_base(path))
            write_manifest(path, manifest)
            return [*downloads.stamps.values(), *bytecode.link_from_other_bases(path, self._python.site)]

        base = LocalBases(setup, "envs").obtain(self._base_key(), build, self._plan_set.max_age_s(self._job))
        if base.reused:
            setup.say(f"{heading}: reusing the environment")
        return base

    def fill_layer(self, layer: Path, base: Path, plan: Plan) -> None:
        """Install the repository's own packages into the layer."""
        job, python = self._job, self._python
        job.setup.say(f"installing the repository's own packages: {', '.join(plan.for_layer)}")
        if not self._runner:
            # The build tools come from the download cache, whose files a running task can change through its base.
            integrity.verify_bases_in_use(job.setup.paths.cache)
        below = [str(base / python.site), *(python.sites if self._found.own_packages else [])]
        request = LayerRequest(str(layer), str(job.root), python, self._options, plan, below)
        with (
            portable_program(job, self._runner) as program,
            hold_downloads(job.setup, self._downloads, "the package cache", shared=True) as downloads,
        ):
            downloads.install_quickly(
                lambda: self._call(program, "layer", request, [Mount(base)]), builds=len(plan.for_layer)
            )

    def _base_key(self) -> str:
        if self._plan_set.empty:
            return cache_key(self._image, self._found.identity)
        pip_settings = {} if self._runner else machine.pip_settings(self._variables, self._python.prefix)
        inputs = keys.base_inputs(self._image, self._variables, pip_settings)
        digests = [local_digests(self._job, plan) for plan in self.plans]
        return cache_key(self._found.identity, self.plans, digests, self._options, inputs)

    def _fill_base(self, path: Path) -> BaseManifest:
        """Install the plans at `path`.

        uv fetches git requirements itself where it can, since it then caches the wheels that it builds. Otherwise the
        agent checks them out, as it knows more ways to log in, and reports which it has tried.
        """
        git_urls = git.urls(self.plans)
        with portable_program(self._job, self._runner) as program:
            if not self._runner and not any(map(_NOT_FOR_UV.match, git_urls)):
                try:
                    return self._install_plans(program, path, self.plans, {})
                except IndexUnreachable:
                    if not git_urls:
                        raise
            return self._install_plans(program, path, *git.check_out(self._job, self.plans, program.folder))

    def _install_plans(
        self, program: PortableProgram, path: Path, plans: list[Plan], git_origins: dict[str, str]
    ) -> BaseManifest:
        pip = _own_pip()
        request = BaseRequest(
            root=str(path),
            code=str(self._job.root),
            python=self._python,
            options=self._options,
            plans=plans,
            git_origins=git_origins,
            on_own_packages=self._found.own_packages,
            link_mode="copy" if self._runner else "hardlink",  # no hard link leads from one mount to another
            spare_pip=str(pip) if pip else None,
        )
        reply = self._call(program, "base", request, [Mount(pip)] if pip else [])
        manifest: BaseManifest = from_json(BaseManifest, reply)
        seals.make_files_read_only(path)
        return manifest

    def _call(
        self,
        program: PortableProgram,
        command: Literal["base", "layer"],
        request: BaseRequest | LayerRequest,
        mounts: list[Mount],
    ) -> Any:
        downloads = self._downloads.path
        variables = {
            "TASK_AGENT_PYTHON": self._python.executable,
            "UV_CACHE_DIR": str(downloads),
            "PIP_CACHE_DIR": str(downloads / "pip"),
        }
        writable = [Mount(path, True) for path in (Path(request.root), self._job.root, downloads)]
        mounts = [*mounts, *self._found.mounts(), *writable, *self._wheel_folders()]
        return program.call(command, request, variables, mounts)

    def _wheel_folders(self) -> list[Mount]:
        """Return the local indexes of the queue and the machine. A task's own list cannot have a folder mounted."""
        places = [line.partition(" ")[2] for line in queue_index_lines(self._job)]
        for key in ("index-url", "find-links"):
            places += self._options.pip_defaults.get(key, "").split()
        paths = {Path(unquote(place.removeprefix("file://"))) for place in places}
        return [Mount(path) for path in sorted(paths) if path.is_absolute() and path.exists()]


def _own_pip() -> Path | None:
    """Return the folder of the agent's own pip."""
    spec = importlib.util.find_spec("pip")
    return Path(spec.origin).parent if spec and spec.origin else None
