"""Prepare an attempt's environment on this machine, by going through all the stages."""

import os
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import Job
from task_agent.envs.cache.integrity import DAMAGE_MARKER
from task_agent.envs.errors import NoPython
from task_agent.envs.install.bytecode import BytecodeCompiler
from task_agent.envs.install.interpreter import FoundInterpreter, activated_python, find_interpreter, needs_python
from task_agent.envs.install.packages import EnvironmentBuilder
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan.conda import pip_part
from task_agent.envs.plan.packages import PlanSet, make_plans
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.install import venvs
from task_agent.envs.portable.protocol import BaseManifest
from task_agent.envs.requirements.conda_selection import CondaList
from task_agent.model.task import InheritedPackages
from task_agent.node.attempts.handover import Handover, write_handover
from task_agent.node.disk.files import remove_tree


class Environment(NamedTuple):
    """An environment that is ready for the task's command.

    Attributes:
        python: The interpreter to run.
        programs: The folders to put first on PATH.
        layer: The attempt's own virtual environment. None if an image is used as it is.
        mounts: What a container needs in order to use it.
        shared: The folders beneath the layer, which other tasks use too. The first is the base.
    """

    python: str
    programs: tuple[str, ...] = ()
    layer: Path | None = None
    mounts: tuple[Mount, ...] = ()
    shared: tuple[Path, ...] = ()

    @property
    def damage_marker(self) -> Path | None:
        """A file that appears if the base is found damaged. A task that starts long after `prepare` checks for it."""
        return self.shared[0] / DAMAGE_MARKER if self.shared else None

    def variables(self, path: str) -> dict[str, str]:
        """Return the variables that activate the environment, given the PATH that the task would otherwise have."""
        variables = {"PATH": os.pathsep.join([*self.programs, path])}
        return {**variables, "VIRTUAL_ENV": str(self.layer)} if self.layer else variables


def has_requirements(job: Job) -> bool:
    """Return whether the task or its queue asks for any package, or the task for a version of Python.

    Raises:
        InvalidSpec: The task's requirements cannot be read.
    """
    return not make_plans(job).empty or bool(job.spec.requirements.python)


def prepare(
    job: Job,
    existing_python: Path | None = None,
    runner: ContainerRunner | None = None,
    conda: CondaList | None = None,
    gpus: bool | None = None,
) -> Environment:
    """Give the attempt the Python and the packages that its task asks for.

    What was installed is logged and recorded in `job.setup`. A second call for the same attempt is safe. The backend
    must call `release` when the attempt is destroyed.

    Args:
        job: The attempt, with its code in place.
        existing_python: The only interpreter to consider. Its packages count as installed, and are not changed.
        runner: Runs the build in the task's image. Without one, it runs on this machine.
        conda: The list that `existing_python` was made from. Only what that leaves to pip is then installed.
        gpus: Whether the task will have GPUs, if those are not leased on this machine.

    Returns:
        The environment to run the command in.

    Raises:
        InvalidSpec: The task's requirements cannot be read.
        PrepareFailed: The interpreter or the packages are not available.
    """
    job, pip_section = pip_part(job, conda) if conda else (job, None)
    setup, plan_set = job.setup, make_plans(job, pip_section)
    source = plan_set.description
    if not (existing_python or runner or plan_set.source):
        existing_python = activated_python(job)
        if existing_python:
            source += ", so the submitter's activated environment is used"
    try:
        found = find_interpreter(job, runner, plan_set, existing_python)
    except NoPython:
        if needs_python(job, plan_set):
            raise
        return Environment("python")
    python = found.python
    where = f" of {python.prefix}" if existing_python else ""
    heading = f"Python {python.version}{where}, {source}"
    plan_set.log_changes(setup)
    on_images_python = bool(runner) and found.own_packages and not found.downloaded
    if on_images_python and plan_set.empty:
        setup.say(f"{heading}: using the image as it is")
        setup.record(python=python.version, packages=tuple(python.packages), environment_reused=True)
        return Environment(python.started_as)

    builder = EnvironmentBuilder(job, runner, found, plan_set, bool(job.gpus) if gpus is None else gpus)
    base = builder.obtain_base(heading)
    manifest = BaseManifest.load(base.path)
    plan = builder.plans[manifest.plan]
    for substitution in manifest.substitutions:
        setup.substituted(substitution)
    setup.record(python=python.version, packages=tuple(plan.frozen(manifest.packages)), environment_reused=base.reused)
    if on_images_python and manifest.empty and not plan.for_layer:
        return Environment(python.started_as)

    layer = setup.folder.layer
    remove_tree(layer)
    venvs.create_layer(layer, python, base.path, manifest.exports)
    write_handover(layer, _handover(job, plan_set, python.version, existing_python))
    if plan.for_layer:
        builder.fill_layer(base.path, plan)
    return Environment(
        python=str(layer / "bin/python"),
        programs=(f"{layer}/bin", f"{python.prefix}/bin") if existing_python else (f"{layer}/bin",),
        layer=layer,
        mounts=(*found.mounts(), Mount(base.path), Mount(layer, True)),
        shared=tuple(_compile_shared_folders(job, runner, found, base.path)),
    )


def _compile_shared_folders(
    job: Job, runner: ContainerRunner | None, found: FoundInterpreter, base: Path
) -> list[Path]:
    """Start compiling the bytecode of the folders that the task shares with others, and return those folders."""
    python, prefix, shared = found.python, Path(found.python.prefix), [base]
    compiler = BytecodeCompiler(job, python, runner, found.mounts())
    compiler.compile_sealed(base, base / python.site)
    if python.home.is_relative_to(job.setup.paths.cache) and seals.sealed_at(python.home):
        # A downloaded interpreter, or a conda environment.
        compiler.compile_sealed(python.home, (python.home / python.site).parent)
        shared.append(python.home)
    # Not the system's own packages, where a view would leave its package manager with a false record.
    is_environment = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
    if found.own_packages and is_environment and not runner and prefix not in shared:
        # Nor all of the prefix, which may hold the user's project.
        library = (prefix / python.site).parent
        compiler.compile_users_environment(library, base)
        shared += [library, prefix / "bin"]
    return shared


def _handover(job: Job, plan_set: PlanSet, python: str, existing_python: Path | None) -> Handover:
    """Describe the environment for the tasks that this one submits."""
    code, facts, activated = str(job.root), job.setup.facts, job.spec.requirements.activated
    if activated and existing_python == Path(activated):
        return Handover(code, activated=activated, python_path=job.spec.python_path)
    if not (plan_set.source or facts.conda_packages or job.spec.requirements.python):
        return Handover(code)
    pip = facts.packages if plan_set.source else None
    return Handover(code, InheritedPackages(python.rpartition(".")[0], pip or (), facts.conda_packages or ()))
