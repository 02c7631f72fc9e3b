"""An attempt's environment, from its requirements to its layer."""

import os
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import Job
from task_agent.envs.cache import interpreters as python_store
from task_agent.envs.install import bytecode
from task_agent.envs.install import interpreter as interpreters
from task_agent.envs.install.packages import Installation
from task_agent.envs.install.program import NoPython
from task_agent.envs.install.runner import Mount, Runner
from task_agent.envs.plan import packages as planning
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.install import venvs
from task_agent.envs.requirements.pip_format import Wanted
from task_agent.model.task import InheritedPackages
from task_agent.node.attempts.handover import Handover, write_handover
from task_agent.node.disk.files import remove_tree


class Environment(NamedTuple):
    python: str
    programs: tuple[str, ...] = ()  # folders for PATH
    layer: Path | None = None
    mounts: tuple[Mount, ...] = ()
    shared: tuple[Path, ...] = ()  # the folders beneath the layer, which other tasks use too; the base is the first

    def variables(self, path: str) -> dict[str, str]:
        variables = {"PATH": os.pathsep.join([*self.programs, path])}
        return {**variables, "VIRTUAL_ENV": str(self.layer)} if self.layer else variables


def wants_nothing(job: Job) -> bool:
    return planning.plan(job).empty and not job.spec.requirements.python


def prepare(
    job: Job,
    foundation: Path | None = None,
    runner: Runner | None = None,
    wanted: Wanted | None = None,
    gpus: bool | None = None,
) -> Environment:
    """`foundation` is an interpreter whose packages count as installed. `gpus` is for those not leased here."""
    setup, planned = job.setup, planning.plan(job, wanted)
    source = planned.words
    if not (foundation or runner or planned.source) and (foundation := interpreters.activated(job)):
        source += ", so the submitter's activated environment is used"
    try:
        found = interpreters.find(job, runner, planned, foundation)
    except NoPython:
        if interpreters.essential(job, planned):
            raise
        return Environment("python")
    python, mounts = found.python, found.mounts(job)
    heading = (
        f"Python {python.version} of {python.prefix}, {source}" if foundation else f"Python {python.version}, {source}"
    )
    planned.announce(setup)
    image_may_do = bool(runner) and found.own_packages and not mounts
    if image_may_do and planned.empty:
        setup.say(f"{heading}: using the image as it is")
        setup.record(python=python.version, packages=tuple(python.packages), environment_reused=True)
        return Environment(python.started_as)

    installation = Installation(job, runner, found, planned, bool(job.gpus) if gpus is None else gpus)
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
    write_handover(layer, _handover(job, planned, python.version, foundation))
    if plan.for_layer:
        installation.fill_layer(layer, base.path, plan)
    shared = _share(bytecode.Compiler(job, python, runner, found.mounts(job)), base.path, found)
    programs = (f"{layer}/bin", f"{python.prefix}/bin") if foundation else (f"{layer}/bin",)
    mounts += [Mount(base.path), Mount(layer, True)]
    return Environment(str(layer / "bin/python"), programs, layer, tuple(mounts), tuple(shared))


def _share(compiler: bytecode.Compiler, base: Path, found: interpreters.Found) -> list[Path]:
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


def _handover(job: Job, planned: planning.Planned, python: str, foundation: Path | None) -> Handover:
    """Describe the environment for the tasks that this one submits."""
    code, facts, activated = str(job.root), job.setup.facts, job.spec.requirements.activated
    if activated and foundation == Path(activated):
        return Handover(code, activated=activated, python_path=job.spec.python_path)
    if not (planned.source or facts.conda_packages or job.spec.requirements.python):
        return Handover(code)
    pip = facts.packages if planned.source else None
    return Handover(code, InheritedPackages(python.rpartition(".")[0], pip or (), facts.conda_packages or ()))
