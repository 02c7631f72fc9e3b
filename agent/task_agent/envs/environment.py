"""An attempt's environment, from its requirements to its layer."""

import os
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import Job
from task_agent.envs.cache import interpreters as python_store
from task_agent.envs.cache.integrity import CHANGED
from task_agent.envs.install import bytecode
from task_agent.envs.install import interpreter as interpreters
from task_agent.envs.install.packages import EnvironmentBuilder
from task_agent.envs.install.program import NoPython
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan import packages as planning
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.install import venvs
from task_agent.envs.requirements.pip_format import RequirementList
from task_agent.model.task import InheritedPackages
from task_agent.node.attempts.handover import Handover, write_handover
from task_agent.node.disk.files import remove_tree


class Environment(NamedTuple):
    python: str
    programs: tuple[str, ...] = ()  # folders for PATH
    layer: Path | None = None
    mounts: tuple[Mount, ...] = ()
    shared: tuple[Path, ...] = ()  # the folders beneath the layer, which other tasks use too; the base is the first

    @property
    def damage_marker(self) -> Path | None:
        """A file that appears if the base is found damaged. A task that starts long after `prepare` checks for it."""
        return self.shared[0] / CHANGED if self.shared else None

    def variables(self, path: str) -> dict[str, str]:
        variables = {"PATH": os.pathsep.join([*self.programs, path])}
        return {**variables, "VIRTUAL_ENV": str(self.layer)} if self.layer else variables


def has_requirements(job: Job) -> bool:
    return not planning.plan(job).empty or bool(job.spec.requirements.python)


def prepare(
    job: Job,
    existing_python: Path | None = None,
    runner: ContainerRunner | None = None,
    wanted: RequirementList | None = None,
    gpus: bool | None = None,
) -> Environment:
    """`existing_python` is an interpreter whose packages count as installed. `gpus` is for those not leased here."""
    setup, planned = job.setup, planning.plan(job, wanted)
    source = planned.words
    if not (existing_python or runner or planned.source) and (existing_python := interpreters.activated(job)):
        source += ", so the submitter's activated environment is used"
    try:
        found = interpreters.find(job, runner, planned, existing_python)
    except NoPython:
        if interpreters.essential(job, planned):
            raise
        return Environment("python")
    python, mounts = found.python, found.mounts(job)
    where = f" of {python.prefix}" if existing_python else ""
    heading = f"Python {python.version}{where}, {source}"
    planned.announce(setup)
    image_may_do = bool(runner) and found.own_packages and not mounts
    if image_may_do and planned.empty:
        setup.say(f"{heading}: using the image as it is")
        setup.record(python=python.version, packages=tuple(python.packages), environment_reused=True)
        return Environment(python.started_as)

    installation = EnvironmentBuilder(job, runner, found, planned, bool(job.gpus) if gpus is None else gpus)
    base, built = installation.base(heading)
    plan, layer = installation.plans[built.plan], setup.folder.layer
    for substitution in built.substitutions:
        setup.substituted(substitution)
    packages = (*planning.own_indexes(job, plan), *built.packages, *plan.local)
    setup.record(python=python.version, packages=packages, environment_reused=base.reused)
    if image_may_do and built.empty and not plan.for_layer:
        return Environment(python.started_as)
    remove_tree(layer)
    venvs.create_layer(layer, python, base.path, built.exports)
    write_handover(layer, _handover(job, planned, python.version, existing_python))
    if plan.for_layer:
        installation.fill_layer(layer, base.path, plan)
    shared = _share(bytecode.BytecodeCompiler(job, python, runner, found.mounts(job)), base.path, found)
    programs = (f"{layer}/bin", f"{python.prefix}/bin") if existing_python else (f"{layer}/bin",)
    mounts += [Mount(base.path), Mount(layer, True)]
    return Environment(str(layer / "bin/python"), programs, layer, tuple(mounts), tuple(shared))


def _share(compiler: bytecode.BytecodeCompiler, base: Path, found: interpreters.FoundInterpreter) -> list[Path]:
    """Return the folders that the task shares with others, and have their bytecode compiled."""
    python, cache = found.python, compiler.job.setup.paths.cache
    home, prefix, shared = python_store.home_of(python), Path(python.prefix), [base]
    compiler.compile_sealed(base, base / python.site)
    if home.is_relative_to(cache) and seals.sealed_at(home):  # a downloaded interpreter, or a conda environment
        compiler.compile_sealed(home, (home / python.site).parent)
        shared.append(home)
    # Not the system's own packages, where a view would leave its package manager with a false record.
    is_environment = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
    if found.own_packages and is_environment and not compiler.runner and prefix not in shared:
        # Nor all of the prefix, which may hold the user's project.
        library = (prefix / python.site).parent
        compiler.compile_users(library, base)
        shared += [library, prefix / "bin"]
    return shared


def _handover(job: Job, planned: planning.PlanSet, python: str, existing_python: Path | None) -> Handover:
    """Describe the environment for the tasks that this one submits."""
    code, facts, activated = str(job.root), job.setup.facts, job.spec.requirements.activated
    if activated and existing_python == Path(activated):
        return Handover(code, activated=activated, python_path=job.spec.python_path)
    if not (planned.source or facts.conda_packages or job.spec.requirements.python):
        return Handover(code)
    pip = facts.packages if planned.source else None
    return Handover(code, InheritedPackages(python.rpartition(".")[0], pip or (), facts.conda_packages or ()))
