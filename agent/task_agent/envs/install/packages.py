"""Install a task's packages: most into a base that is shared, and the repository's own into the attempt's layer."""

import importlib.util
import re
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from task_agent.backend import Job
from task_agent.envs import machine
from task_agent.envs.cache import integrity
from task_agent.envs.cache.bases import LocalBases, hold_downloads
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.errors import IndexUnreachable
from task_agent.envs.install import bytecode
from task_agent.envs.install.interpreter import FoundInterpreter
from task_agent.envs.install.program import PortableProgram, portable_program
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan import git
from task_agent.envs.plan.packages import PlanSet, install_options, local_digests, queue_index_lines
from task_agent.envs.portable.cache import keys, seals
from task_agent.envs.portable.cache.bases import Base
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.envs.portable.protocol import InstallRequest, Plan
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
        self._options = install_options(job, found.own_packages, gpus and not plan_set.empty, pip_defaults)
        self._image = runner.identity if runner else None
        self._variables = job.environment if runner else job.setup.environment
        downloads_key = cache_key(keys.download_cache_inputs(self._image, self._variables))
        self._downloads = CacheEntry.of(job.setup.paths.cache, "uv", downloads_key)
        installed = found.python.packages if found.own_packages else []
        self.plans = git.pin_commits(job, plan_set.plans, installed)

    def obtain_base(self, heading: str) -> Base:
        """Find or build the base, and log which after `heading`."""
        setup = self._job.setup

        def build(path: Path) -> list[FileStamp]:
            setup.say(f"{heading}: building the environment")
            path.mkdir()
            with hold_downloads(setup, self._downloads, "the package cache", shared=True) as downloads:
                downloads.install(lambda: self._fill_base(path))
            return [*downloads.stamps.values(), *bytecode.link_from_other_bases(path, self._python.site)]

        base = LocalBases(setup, "envs").obtain(self._base_key(), build, self._plan_set.max_age_s(self._job))
        if base.reused:
            setup.say(f"{heading}: reusing the environment")
        return base

    def fill_layer(self, base: Path, plan: Plan) -> None:
        """Install the repository's own packages into the attempt's layer. `plan` is the one that the base holds."""
        job = self._job
        job.setup.say(f"installing the repository's own packages: {', '.join(plan.for_layer)}")
        if not self._runner:
            # The build tools come from the download cache, whose files a running task can change through its base.
            integrity.verify_bases_in_use(job.setup.paths.cache)
        with (
            portable_program(job, self._runner) as program,
            hold_downloads(job.setup, self._downloads, "the package cache", shared=True) as downloads,
        ):
            downloads.install_quickly(
                lambda: self._call(program, "layer", base, self.plans), builds=len(plan.for_layer)
            )

    def _base_key(self) -> str:
        if self._plan_set.empty:
            return cache_key(self._image, self._found.identity)
        pip_settings = {} if self._runner else machine.pip_settings(self._variables, self._python.prefix)
        inputs = keys.base_inputs(self._image, self._variables, pip_settings)
        return cache_key(self._found.identity, self.plans, local_digests(self._job, self.plans), self._options, inputs)

    def _fill_base(self, path: Path) -> None:
        """Install the plans at `path`.

        uv fetches git requirements itself where it can, since it then caches the wheels that it builds. Otherwise the
        agent checks them out, as it knows more ways to log in, and reports which it has tried.
        """
        git_urls = git.urls(self.plans)
        with portable_program(self._job, self._runner) as program:
            if not self._runner and not any(map(_NOT_FOR_UV.match, git_urls)):
                try:
                    return self._install_plans(program, path, self.plans)
                except IndexUnreachable:
                    if not git_urls:
                        raise
            return self._install_plans(program, path, git.check_out(self._job, self.plans, program.folder))

    def _install_plans(self, program: PortableProgram, base: Path, plans: list[Plan]) -> None:
        self._call(program, "base", base, plans)
        seals.make_files_read_only(base)

    def _call(self, program: PortableProgram, command: Literal["base", "layer"], base: Path, plans: list[Plan]) -> None:
        layer, downloads, pip = self._job.folder.layer, self._downloads.path, _own_pip()
        request = InstallRequest(
            base=str(base),
            layer=str(layer),
            code=str(self._job.root),
            python=self._python,
            options=self._options,
            plans=plans,
            link_mode="copy" if self._runner else "hardlink",  # no hard link leads from one mount to another
            spare_pip=str(pip) if pip else None,
        )
        variables = {
            "TASK_AGENT_PYTHON": self._python.executable,
            "UV_CACHE_DIR": str(downloads),
            "PIP_CACHE_DIR": str(downloads / "pip"),
        }
        if command == "base":
            mounts = [Mount(pip), Mount(base, True)] if pip else [Mount(base, True)]
        else:
            mounts = [Mount(base), Mount(layer, True)]
        mounts += [*self._found.mounts(), Mount(self._job.root, True), Mount(downloads, True), *self._wheel_folders()]
        program.call(command, request, variables, mounts)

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
