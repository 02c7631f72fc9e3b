"""From a task's conda list to a command that runs in it."""

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from task_agent import envs
from task_agent.backend import BackendContext, Check, Job, PrepareFailed
from task_agent.envs import cache_key
from task_agent.envs.cache import bases
from task_agent.envs.plan import packages as planning
from task_agent.envs.plan import python_version as versions
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.envs.portable.cache.seals import FONT_CACHE
from task_agent.envs.portable.protocol import name_of as pip_name_of
from task_agent.envs.requirements.pip_format import RequirementList, parse
from task_agent.node.environment import inherited_environment
from task_agent_backends.conda import lists, prefixes
from task_agent_backends.conda.lists import CondaList, name_of, version_of
from task_agent_backends.conda.options import CondaOptions
from task_agent_backends.conda.tool import CondaTool, Unsolvable, find_executable
from task_agent_backends.process import Launch, ProcessBackend

_SOLVED_LIST = "conda-meta/task-agent-list"  # which of the task's lists a prefix holds
_SOLVER_VARIABLES = re.compile(r"(CONDA|MAMBA)_(OVERRIDE_.*|SUBDIR|CHANNEL.*|PINNED_PACKAGES)|CONDARC|MAMBARC")


class CondaBackend(ProcessBackend[CondaOptions]):
    Options = CondaOptions

    def __init__(self, options: CondaOptions, context: BackendContext) -> None:
        super().__init__(options, context)
        self._named: dict[str, Path] = {}  # asking conda takes up to seconds

    def probe(self, thorough: bool = False) -> list[Check]:
        if "/" in self.options.base:  # which may need no conda at all
            if _is_prefix(base := Path(self.options.base).expanduser()):
                return [Check("conda.base", True, str(base))]
            return [Check("conda.base", False, f"{base} is not a conda environment", "correct conda.base")]
        try:
            return [Check("conda", True, find_executable(self.options, os.environ))]
        except PrepareFailed as error:
            return [Check("conda", False, error.message, error.hint)]

    def prepare(self, job: Job) -> Launch:
        setup = job.setup
        prefix, chosen = self._prefix(job)
        packages = prefixes.installed(prefix)
        setup.record(conda_packages=tuple(f"{name}=={version}" for name, (version, _) in packages.items()))

        variables = {name: value for name, value in chosen.variables.items() if name not in job.environment}
        given = {**inherited_environment(job.queue.inherited), **job.environment, **variables}
        variables |= prefixes.activate(prefix, given, setup)
        setup.environment.update(variables)  # pip builds with conda's compilers and libraries

        if "pytorch" in packages and job.gpus:  # named, so that a CPU build is refused
            chosen = chosen._replace(asked=replace(chosen.asked, extra=(*chosen.asked.extra, "torch")))
        reused = setup.facts.environment_reused
        job, wanted = _for_pip(job, chosen)
        environment = envs.prepare(job, prefix / "bin/python", wanted=wanted)
        setup.record(environment_reused=reused and setup.facts.environment_reused)
        variables |= environment.variables(variables["PATH"])
        return Launch(job.spec.command.argv(environment.python), variables, envs.private_view(job, environment.shared))

    def destroy(self, attempt: str) -> None:
        super().destroy(attempt)
        envs.release(self.context.paths, self.context.folder(attempt))

    def _prefix(self, job: Job) -> tuple[Path, CondaList]:
        setup, base = job.setup, self._base(job)
        own = prefixes.installed(base) if base else {}
        python = own["python"][0] if "python" in own else job.spec.requirements.python or versions.OWN_VERSION
        candidates = [self._completed(found, job, "python" in own) for found in lists.choose(job, python)]
        if base and all(prefixes.satisfies(own, spec) for spec in candidates[0].specs):
            setup.say(f"{_heading(candidates[0])}: using {base} as it is")
            setup.record(environment_reused=True)
            return base, candidates[0]

        variables = {name: value for name, value in setup.environment.items() if _SOLVER_VARIABLES.fullmatch(name)}
        cuda = planning.method(job, gpus=True).cuda_version if job.gpus else ""
        variables.setdefault("CONDA_OVERRIDE_CUDA", cuda)

        def build(path: Path) -> Iterable[FileStamp]:
            tool = CondaTool(self.options, setup, variables)
            for number, candidate in enumerate(candidates):
                setup.say(f"{_heading(candidate)}: building the environment")
                try:
                    stamps = tool.create(path, candidate.specs, candidate.channels, clone=base)
                except Unsolvable:
                    if candidate is candidates[-1]:
                        raise
                    setup.say(f"WARNING: {candidate.source} cannot be installed here")
                else:
                    (path / FONT_CACHE).mkdir(parents=True, exist_ok=True)
                    (path / _SOLVED_LIST).write_text(str(number))
                    break
            return stamps

        shape = [(sorted(candidate.specs), candidate.channels) for candidate in candidates]
        key = cache_key(
            shape, self.options.executable, self.options.arguments, variables, base and prefixes.identity(base)
        )
        moves = any(name_of(spec) != "python" and not _is_pinned(spec) for spec in candidates[0].specs)
        built = bases.obtain(setup, "conda", key, build, job.queue.packages.refresh_s if moves else None)
        number = int((built.path / _SOLVED_LIST).read_text())
        if built.reused:
            setup.say(f"{_heading(candidates[number])}: reusing the environment")
        if number:
            instead = candidates[number].source or "its pip list"
            setup.substituted(f"{candidates[0].source} cannot be installed here, so {instead} was used")
        setup.record(environment_reused=built.reused)
        return built.path, candidates[number]

    def _completed(self, found: CondaList, job: Job, has_python: bool) -> CondaList:
        """With the queue's packages and channels, and with a Python unless the base has one."""
        named = set(map(name_of, found.specs))
        added = () if job.queue.packages.source == "none" else self.options.packages
        specs = [*found.specs, *(spec for spec in added if name_of(spec) not in named)]
        if not has_python:
            listed = next((spec for spec in specs if name_of(spec) == "python"), "")
            specs = [spec for spec in specs if spec != listed] + [_python(job, found, listed)]
        channels = dict.fromkeys([*found.channels, *self.options.channels])
        return found._replace(specs=tuple(specs), channels=tuple(channels))

    def _base(self, job: Job) -> Path | None:
        name = (self.options.image_as_base and job.spec.container.image) or self.options.base
        if not name:
            return None
        base = Path(name).expanduser() if "/" in name else self._named.get(name)
        if "/" not in name and not (base and _is_prefix(base)):
            base = CondaTool(self.options, job.setup).prefix_named(name)
        if not (base and base.is_absolute() and _is_prefix(base)):
            hint = "give a name that `conda env list` shows to the agent's user, or an absolute path"
            raise PrepareFailed(f"there is no conda environment {name!r} on this machine", hint)
        self._named[name] = base
        return base


def _python(job: Job, found: CondaList, listed: str) -> str:
    """The spec for the task's own version, else the list's, else the project's or the queue's."""
    version = re.match(r"=*([\d.]*)", version_of(listed))
    asked = versions.required(job, "")
    if version_of(listed) and (asked == versions.ANY or (version and f"{version[1]}.".startswith(f"{asked}."))):
        return listed
    for_pip, wanted = _for_pip(job, found)
    wish = versions.requests(job, versions.required(job, planning.plan(for_pip, wanted).python))[0]
    if wish[0].isdigit() and wish != versions.ANY:
        return f"python={wish}"
    if not found.specs and versions.fits(f"{versions.OWN_VERSION}.0", wish):
        return f"python={versions.OWN_VERSION}"  # the newest, which conda would take, may lack wheels
    return "python" if wish == versions.ANY else f"python{wish}"


def _for_pip(job: Job, chosen: CondaList) -> tuple[Job, RequirementList | None]:
    job = dataclasses.replace(job, spec=replace(job.spec, requirements=chosen.asked))
    if not chosen.pip:
        return job, None
    named = set(map(pip_name_of, chosen.asked.packages)) - {""}
    lines = [*(line for line in chosen.pip if pip_name_of(line) not in named), *chosen.asked.packages]
    source = f"the pip section of {chosen.source}"
    return job, parse("\n".join(lines), source, job.root, job.setup.environment, chosen.folder)


def _heading(chosen: CondaList) -> str:
    return f"conda packages from {chosen.source}" if chosen.source else "no conda list"


def _is_pinned(spec: str) -> bool:
    return version_of(spec).startswith("=") and "*" not in spec


def _is_prefix(path: Path) -> bool:
    return (path / "conda-meta").is_dir()
