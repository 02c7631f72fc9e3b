"""An attempt's environment, from its requirements to its layer."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from task_agent.cache.entries import Entry
from task_agent.envs import bases, bytecode, interpreters, planning
from task_agent.envs.context import Job, Mount, Runner
from task_agent.envs.notes import key_of
from task_agent.envs.planning import Planned
from task_agent.envs.portable import venvs
from task_agent.envs.portable.building import Built
from task_agent.envs.portable.dists import without_login
from task_agent.envs.portable.indexes import pip_settings
from task_agent.envs.portable.orders import Failure, Interpreter, Plan
from task_agent.envs.program import NoPython, program, spare_pip
from task_agent.envs.requirements import Wanted
from task_agent.host.files import remove_tree
from task_agent.model.errors import PrepareFailed

_BUILD_VARIABLES = re.compile(
    r"CC|CXX|(C|CPP|CXX|LD)FLAGS|CMAKE_ARGS|CUDA_HOME|TORCH_CUDA_ARCH_LIST|FORCE_CUDA|(HOROVOD|FLASH_ATTENTION|APEX|DS_BUILD)_.*"
)
_INSTALLER_VARIABLES = re.compile(r"(PIP|UV)_(?!CACHE_DIR|.*TIMEOUT|DISABLE_PIP|NO_CACHE|PYTHON).*")


class Environment(NamedTuple):
    python: str
    programs: tuple[str, ...] = ()  # folders for PATH
    layer: Path | None = None
    mounts: tuple[Mount, ...] = ()

    def variables(self, path: str) -> dict[str, str]:
        variables = {"PATH": os.pathsep.join([*self.programs, path])}
        return {**variables, "VIRTUAL_ENV": str(self.layer)} if self.layer else variables


class _Manifest(msgspec.Struct):
    built: Built
    site_changed_at: int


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
    setup, settings, asked = job.setup, job.queue.packages, job.spec.requirements
    planned = planning.plan(job, wanted)
    need = interpreters.required(job, planned.python)
    own_packages = bool(runner) if settings.system_packages is None else settings.system_packages
    own_packages |= settings.source == "none"
    source = f"packages from {planned.source}" if planned.source else "no requirements"
    if asked.activated and not (foundation or runner or planned.source or asked.python):
        foundation, source = Path(asked.activated), "no requirements, so the submitter's activated environment is used"
    own_packages |= bool(foundation)
    essential = not planned.empty or need != interpreters.ANY or job.spec.command.kind == "python"
    try:
        found = interpreters.find(job, runner, need, foundation, own_packages, essential)
    except NoPython as error:
        if foundation:
            raise PrepareFailed(f"{foundation} is not Python 3.6 or later", "correct the path") from error
        if essential:
            raise
        return Environment("python")
    python = found.python
    if foundation:
        source += f", on top of {python.prefix}" if planned.source else f" ({python.prefix})"
    downloaded = Path(python.executable).is_relative_to(setup.paths.cache)
    mounts = [Mount(Path(python.executable).parents[1])] if downloaded else []
    for remark in planned.remarks:
        setup.say(remark)
    if runner and planned.empty and own_packages and not downloaded:
        setup.say(f"Python {python.version}, {source}: using the image as it is")
        setup.record(python=python.version, packages=tuple(python.packages), environment_reused=True)
        return Environment(python.started_as)

    build = _Build(job, runner, python, own_packages, planned, mounts, bool(job.gpus) if gpus is None else gpus)
    heading = f"Python {python.version}, {source}"
    base, built = build.base(found, heading)
    layer = setup.folder.layer
    remove_tree(layer)
    venvs.create_layer(layer, python, base.path, built.exports)
    plan = build.plans[built.plan]
    if plan.local:
        build.fill_layer(layer, base.path, plan)
    bytecode.compile_beside(base.path, python.site, python.executable, runner, mounts)
    for substitution in built.substitutions:
        setup.substituted(substitution)
    indexes = [option for option in plan.options if option not in planning.queue_options(job)]
    packages = (*map(without_login, indexes), *built.packages, *plan.local)
    setup.record(python=python.version, packages=packages, environment_reused=base.reused)
    programs = (str(layer / "bin"), *([f"{python.prefix}/bin"] if foundation else []))
    return Environment(str(layer / "bin/python"), programs, layer, (*mounts, Mount(base.path), Mount(layer, True)))


class _Build:
    def __init__(
        self,
        job: Job,
        runner: Runner | None,
        python: Interpreter,
        own_packages: bool,
        planned: Planned,
        mounts: list[Mount],
        gpus: bool,
    ) -> None:
        self._job, self._runner, self._python, self._own_packages = job, runner, python, own_packages
        self._planned, self._mounts = planned, mounts
        self._method = planning.method(job, gpus and not planned.empty)
        self._variables = job.environment if runner else job.setup.environment
        self._build_variables = {k: v for k, v in self._variables.items() if _BUILD_VARIABLES.fullmatch(k)}
        first, *reserve = planned.plans
        self.plans = [planning.with_commits(job, first, python.packages if own_packages else []), *reserve]

    def base(self, found: interpreters.Found, heading: str) -> tuple[bases.Base, Built]:
        job, python = self._job, self._python
        manifests: dict[Path, _Manifest] = {}

        def whole(path: Path) -> bool:
            with suppress(OSError, msgspec.DecodeError):
                manifests[path] = msgspec.json.decode((path / "manifest.json").read_bytes(), type=_Manifest)
                return manifests[path].site_changed_at == (path / python.site).stat().st_mtime_ns
            return False

        def build(path: Path) -> None:
            job.setup.say(f"{heading}: building the environment")
            built = self._fill_base(path)
            bytecode.borrow(path, python.site)
            (path / python.site / "__pycache__").mkdir(exist_ok=True)
            manifest = _Manifest(built, (path / python.site).stat().st_mtime_ns)
            (path / "manifest.json").write_bytes(msgspec.json.encode(manifest))

        place = (
            self._runner and self._runner.identity,
            found.identity,
            self._own_packages and (python.sites, python.packages),
        )
        key = key_of(place, None if self._planned.empty else self._shape())
        refresh_s = job.queue.packages.refresh_s if self._planned.moves else None
        base = bases.obtain(job.setup, "envs", key, build, refresh_s, whole, exposed=not self._runner)
        if base.reused:
            job.setup.say(f"{heading}: reusing the environment")
        return base, manifests[base.path].built

    def fill_layer(self, layer: Path, base: Path, plan: Plan) -> None:
        self._job.setup.say(f"installing the repository's own packages: {', '.join(plan.local)}")
        below = [str(base / self._python.site), *self._python.sites * self._own_packages]
        with self._installing(layer, [Mount(base)]) as (call, _):
            call("local", {"plan": plan, "below": below})

    def _shape(self) -> object:
        """Everything besides the interpreter that decides what gets installed."""
        variables = {name: value for name, value in self._variables.items() if _INSTALLER_VARIABLES.fullmatch(name)}
        try:
            pip = {} if self._runner else pip_settings(self._variables, self._python.prefix)
        except Failure as failure:
            raise PrepareFailed(failure.message, failure.hint) from failure
        digests = [planning.local_digests(self._job, plan) for plan in self.plans]
        return self.plans, digests, self._method, self._build_variables, variables, pip

    def _fill_base(self, path: Path) -> Built:
        path.mkdir()
        pip = spare_pip()
        with self._installing(path, [Mount(pip)] if pip else []) as (call, folder):
            plans, origins = planning.checked_out(self._job, self.plans, folder) if self._runner else (self.plans, {})
            orders = {"plans": plans, "origins": origins, "on_own_packages": self._own_packages}
            # No hard link leads from one of a container's mounts to another.
            orders |= {"spare_pip": str(pip or ""), "link_mode": "copy" if self._runner else "hardlink"}
            return msgspec.convert(call("base", orders), Built)

    @contextmanager
    def _installing(self, root: Path, mounts: list[Mount]) -> Iterator[tuple[Any, Path]]:
        job, runner = self._job, self._runner
        # Wheels that were built from source fit only the system and the variables that they were built with.
        cache = Entry.of(job.setup.paths.cache, "uv", key_of(runner and runner.identity, self._build_variables))
        variables = {"TASK_AGENT_PYTHON": self._python.executable, "UV_CACHE_DIR": str(cache.path)}
        variables["PIP_CACHE_DIR"] = str(cache.path / "pip")
        mounts = [*mounts, *self._mounts, *(Mount(path, True) for path in (root, job.root, cache.path))]
        links = (Path(option.partition(" ")[2]) for option in planning.queue_options(job))
        mounts += [Mount(link) for link in links if link.is_absolute() and link.exists()]
        common = {"root": str(root), "code": str(job.root), "python": self._python, "method": self._method}
        with job.setup.lock(cache.lock, "the package cache", shared=True), program(job, runner) as run:
            cache.path.mkdir(exist_ok=True)
            cache.touch()
            yield lambda verb, orders: run.call(verb, common | orders, variables, mounts), run.folder
