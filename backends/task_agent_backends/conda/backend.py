"""Prepare a task's conda environment, and the launch of its command in it."""

import os
import re
from pathlib import Path

from task_agent import envs
from task_agent.backend import BackendContext, Check, Job, Launch, PrepareFailed, ProcessBackend
from task_agent_backends.conda import prefixes
from task_agent_backends.conda.options import CondaOptions
from task_agent_backends.conda.tool import CondaTool, Unsolvable, find_executable

_SOLVED_LIST = "conda-meta/task-agent-list"  # which of the task's lists a prefix holds
_SOLVER_VARIABLES = re.compile(r"(CONDA|MAMBA)_(OVERRIDE_.*|SUBDIR|CHANNEL.*|PINNED_PACKAGES)|CONDARC|MAMBARC")


class CondaBackend(ProcessBackend[CondaOptions]):
    """Runs tasks on this machine, in a cached conda environment with their pip packages on top."""

    Options = CondaOptions

    def __init__(self, options: CondaOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self._prefixes_by_name: dict[str, Path] = {}  # asking conda takes up to seconds

    def probe(self, thorough: bool = False) -> list[Check]:
        if "/" in self.options.base:  # which may need no conda at all
            base = Path(self.options.base).expanduser()
            if prefixes.is_prefix(base):
                return [Check("conda.base", True, str(base))]
            return [Check("conda.base", False, f"{base} is not a conda environment", "correct conda.base")]
        try:
            return [Check("conda", True, find_executable(self.options, os.environ))]
        except PrepareFailed as error:
            return [Check("conda", False, error.message, error.hint)]

    def prepare(self, job: Job) -> Launch:
        setup = job.setup
        prefix, chosen = self._obtain_prefix(job)
        packages = prefixes.installed(prefix)
        setup.record(conda_packages=tuple(f"{name}=={version}" for name, (version, _) in packages.items()))

        variables = {name: value for name, value in chosen.variables.items() if name not in job.environment}
        given = {**job.inherited, **job.environment, **variables}
        variables |= prefixes.activate(prefix, given, setup)
        setup.environment.update(variables)  # pip builds with conda's compilers and libraries

        if "pytorch" in packages and job.gpus:  # named, so that a CPU build is refused
            chosen = chosen.also_from_pip("torch")
        reused = setup.facts.environment_reused
        environment = envs.prepare(job, prefix / "bin/python", conda=chosen)
        setup.record(environment_reused=reused and setup.facts.environment_reused)
        variables |= environment.variables(variables["PATH"])
        return Launch(job.spec.command.argv(environment.python), variables, envs.private_view(job, environment.shared))

    def destroy(self, attempt: str) -> None:
        super().destroy(attempt)
        envs.release(self.context.paths, self.context.folder(attempt))

    def _obtain_prefix(self, job: Job) -> tuple[Path, envs.CondaList]:
        """Return the conda environment for the task, and which of its lists that holds."""
        setup, options, base = job.setup, self.options, self._base(job)
        installed = prefixes.installed(base) if base else {}
        base_python = installed["python"][0] if "python" in installed else None
        lists = envs.conda_lists(job, options.packages, options.channels, base_python)
        if base and lists[0].is_met_by(installed):
            setup.say(f"{_heading(lists[0])}: using {base} as it is")
            setup.record(environment_reused=True)
            return base, lists[0]

        variables = {name: value for name, value in setup.environment.items() if _SOLVER_VARIABLES.fullmatch(name)}
        cuda = envs.cuda_version(job) if job.gpus else None
        variables.setdefault("CONDA_OVERRIDE_CUDA", cuda or "")

        def create(prefix: Path, package_cache: Path) -> None:
            tool = CondaTool(options, setup, variables)
            for number, wanted in enumerate(lists):
                setup.say(f"{_heading(wanted)}: building the environment")
                try:
                    tool.create(prefix, wanted, package_cache, clone=base)
                except Unsolvable:
                    if wanted is lists[-1]:
                        raise
                    setup.say(f"WARNING: {wanted.source} cannot be installed here")
                else:
                    (prefix / _SOLVED_LIST).write_text(str(number))
                    return

        contents = [(sorted(wanted.specs), wanted.channels) for wanted in lists]
        key = envs.cache_key(
            contents, options.executable, options.arguments, variables, base and prefixes.identity(base)
        )
        max_age_s = job.queue.packages.refresh_s if lists[0].can_change else None
        built = envs.obtain_prefix(setup, key, create, max_age_s)
        solved = lists[int((built.path / _SOLVED_LIST).read_text())]
        if built.reused:
            setup.say(f"{_heading(solved)}: reusing the environment")
        if solved is not lists[0]:
            setup.substituted(
                f"{lists[0].source} cannot be installed here, so {solved.source or 'its pip list'} was used"
            )
        setup.record(environment_reused=built.reused)
        return built.path, solved

    def _base(self, job: Job) -> Path | None:
        """Return the user's own environment that the queue or the task names, if either does."""
        name = (self.options.image_as_base and job.spec.container.image) or self.options.base
        if not name:
            return None
        base = Path(name).expanduser() if "/" in name else self._prefixes_by_name.get(name)
        if "/" not in name and not (base and prefixes.is_prefix(base)):
            base = CondaTool(self.options, job.setup).prefix_named(name)
        if not (base and base.is_absolute() and prefixes.is_prefix(base)):
            hint = "give a name that `conda env list` shows to the agent's user, or an absolute path"
            raise PrepareFailed(f"there is no conda environment {name!r} on this machine", hint)
        self._prefixes_by_name[name] = base
        return base


def _heading(chosen: envs.CondaList) -> str:
    return f"conda packages from {chosen.source}" if chosen.source else "no conda list"
