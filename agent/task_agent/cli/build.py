"""The `build` command: export a task's code and environment as a folder or an image that runs without the agent."""

import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from task_agent import envs
from task_agent.backend import Job
from task_agent.backend.loading import make_backend
from task_agent.clearml.commands.flags import chosen_engine, queue_flags
from task_agent.clearml.commands.parsing import CompatCommand
from task_agent.client.offline import stored_task
from task_agent.config.loading import load_agent_file, load_settings
from task_agent.config.queues import make_queue
from task_agent.model.attempt import Attempt, Gpu
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.logs import Cursor
from task_agent.model.secrets import mask_secrets, secrets_in
from task_agent.model.settings import QueueSettings
from task_agent.model.task import InPlace, TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import remove_tree
from task_agent.node.logs.reading import read_log
from task_agent.node.logs.secret_list import add_secrets, read_secrets
from task_agent.node.paths import Paths
from task_agent.node.service_user import become_service_user
from task_agent.worker.job import make_job, make_setup


@click.command(cls=CompatCommand)
@click.option("--id", "task", required=True, metavar="ID", help="A local task's number, or a ClearML task's id.")
@click.option("--target", metavar="NAME", help="The folder to make; with --docker or --podman, the image.")
@click.option("--python-version", metavar="X.Y", help="In place of the version that the task asks for.")
@click.option("--install-globally", is_flag=True, help="Install into the interpreter itself, with no environment.")
@click.option("--force-docker", is_flag=True, help="Use the given image even if the task names its own.")
@click.option(
    "--entry-point",
    type=click.Choice(["reuse_task", "clone_task"]),
    help="Have the image report to the ClearML server, as the task itself or as a new copy of it.",
)
@queue_flags
def build(
    task: str,
    target: str | None,
    python_version: str | None,
    install_globally: bool,
    force_docker: bool,
    entry_point: str | None,
    **flags: Any,
) -> None:
    """Make a folder or an image that holds a task's code and environment.

    The task is neither run nor changed. An image runs it with a plain `docker run`, holds no credentials, and can be
    the image of other tasks.
    """
    engine = chosen_engine(flags["docker"], flags["podman"])
    is_local = task.isdecimal() and len(task) < 32
    if entry_point and (is_local or not engine):
        raise InvalidSpec("--entry-point is for the image of a ClearML task", "leave it out, or add --docker")
    if not (task.isascii() and task.isalnum()):
        raise InvalidSpec(f"{task!r} is no task id", "`task-agent ls` and ClearML's web UI show the ids")
    target = target or f"task_id_{task}"
    paths, place = Paths.find(), Path(target).expanduser().absolute()
    if is_local and not become_service_user(paths):
        raise TaskAgentError("a stored task may hold secrets, so only the daemon's user can read it", "use sudo")
    with _temporary_state(paths) as own:
        folder = AttemptFolder.of(own, f"{task}.1")
        folder.create()
        if is_local:
            spec, queue = _local_task(task, engine, flags, paths)
        else:
            from task_agent.clearml.commands.build import read_server_task

            spec, queue = read_server_task(task, flags, paths, folder.path / "tools", entry_point)
        if isinstance(spec.code, InPlace):
            raise InvalidSpec(f"task {task} runs in place, so it has no code to copy", "submit it without --in-place")
        if python_version:
            spec = replace(spec, requirements=replace(spec.requirements, python=python_version))
        if force_docker:
            spec = replace(spec, container=replace(spec.container, image="", arguments=()))
        given = [spec.environment, spec.container.setup_script, queue.environment, queue.sections]
        add_secrets(folder, [*spec.secrets, *secrets_in(given)])
        # This GPU only selects PyTorch's build. It is neither leased nor used.
        gpus = (Gpu("0"),) if not flags["cpu_only"] and _uses_gpus(queue) else ()
        attempt = Attempt(task, 1, queue, "build", gpus, time.time(), spec)
        with _showing_log(folder):
            job = make_job(attempt, make_setup(attempt, own))
            if engine:
                backend = make_backend(queue, own)
                home, result = backend.export(job, target, install_globally), f"image: {target}"
            else:
                home, result = place, f"command: {_fill_folder(job, place, install_globally)}"
    click.echo(
        f"environment: {home}/env\nsource: {home}/code\nworking folder: {home / 'code' / spec.workdir}\n{result}"
    )


def _uses_gpus(queue: QueueSettings) -> bool:
    if queue.gpu_groups == "auto":
        return os.path.exists("/dev/nvidiactl")
    return bool(queue.gpu_groups or queue.gpus_per_task)


def _local_task(task: str, engine: str | None, flags: dict[str, Any], paths: Paths) -> tuple[TaskSpec, QueueSettings]:
    """Return a stored task's spec and its queue's settings, switched to the backend that builds it.

    The section of that backend comes from the first queue that uses it, preferring the task's own.
    """
    name, spec = stored_task(paths, task)
    queues = load_settings(paths.config).queues
    backend = engine or "venv"
    plain = make_queue({"name": name, "backend": backend}, "the command line", load_agent_file(paths.config)[1])
    queue = queues.get(name, plain)
    engine_queue = next(other for other in (queue, *queues.values(), plain) if other.backend == backend)
    section = engine_queue.sections.get(backend, {})
    words = [word for word in flags[engine] if word] if engine else []
    if words:
        image, _, arguments = f"{words[0].strip()} {shlex.join(words[1:])}".partition(" ")
        section = {**section, "image": image, "image_arguments": arguments}
    return spec, replace(queue, backend=backend, sections={**queue.sections, backend: section})


@contextmanager
def _temporary_state(paths: Paths) -> Iterator[Paths]:
    """Yield folders with a separate state, which a running daemon will not clean up, and the shared cache."""
    shares = paths.cache.is_dir() and paths.cache.stat().st_uid == os.geteuid()
    state = Path(tempfile.mkdtemp(prefix="build-", dir=paths.state if shares and paths.state.is_dir() else None))
    try:
        own = Paths(paths.config, state, paths.cache if shares else state / "cache")
        own.create()
        own.snapshots.symlink_to(paths.snapshots)
        yield own
    finally:
        remove_tree(state)


@contextmanager
def _showing_log(folder: AttemptFolder) -> Iterator[None]:
    """Copy the setup log to standard error, and mask secrets in any error that is raised."""
    ended = threading.Event()

    def show() -> None:
        cursor = Cursor()
        while True:
            chunk = read_log(folder, cursor, ended.is_set())
            if chunk.done:
                return
            sys.stderr.buffer.write(chunk.data)
            sys.stderr.buffer.flush()
            cursor = chunk.next
            ended.wait(0 if chunk.data else 0.1)

    thread = threading.Thread(target=show)
    thread.start()
    try:
        yield
    except TaskAgentError as error:
        raise TaskAgentError(*mask_secrets([error.message, error.hint], read_secrets(folder))) from error
    finally:
        ended.set()
        thread.join()


def _fill_folder(job: Job, home: Path, globally: bool) -> str:
    """Put the code and the environment into `home`, and return the shell command that runs the task there."""
    if home.exists() and (not home.is_dir() or any(home.iterdir())):
        raise InvalidSpec(f"{home} exists already", "remove it, or give another --target")
    bundle = job.folder.path / "bundle"
    envs.write_bundle(job, bundle, image=False, gpus=bool(job.gpus))
    (home / "output").mkdir(parents=True)
    try:
        for source in (job.folder.code, job.folder.path / "tools"):
            if source.exists():
                shutil.copytree(source, home / source.name, symlinks=True)
        script: list[str | Path] = ["sh", bundle / "build.sh", home / "code", home / "env"]
        environment = {**job.setup.environment, "TASK_AGENT_UV": str(envs.uv_path())}
        if job.setup.run([*script, *(["--globally"] if globally else [])], env=environment, check=False).code:
            raise TaskAgentError("the environment cannot be built; the reason is above")
    except BaseException:
        for path in home.iterdir():
            remove_tree(path)
        raise
    moved = partial(job.folder.relocate, home=home)
    activate = home / "env/activate.sh"
    exports = (f"export {name}={shlex.quote(moved(value))}\n" for name, value in _lasting_variables(job).items())
    activate.write_bytes(os.fsencode("".join(exports)) + activate.read_bytes())  # first, since it extends PATH
    argv = [moved(word) for word in job.spec.command.argv("python")]
    return f". {shlex.quote(str(activate))} && {mask_secrets(shlex.join(argv))}"


def _lasting_variables(job: Job) -> dict[str, str]:
    """Return the variables for activate.sh: those that hold no secret and do not belong to one attempt."""
    shown = mask_secrets(job.environment, read_secrets(job.folder))
    kept = {name: value for name, value in job.environment.items() if shown[name] == value and name.isidentifier()}
    if left_out := job.environment.keys() - kept.keys():
        job.setup.say(f"left out of activate.sh, for you to supply: {', '.join(sorted(left_out))}")
    return {name: value for name, value in kept.items() if name not in ("TASK_AGENT_TASK_ID", "TASK_AGENT_ATTEMPT")}
