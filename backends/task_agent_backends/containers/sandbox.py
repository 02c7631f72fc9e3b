"""An attempt's image with all its settings: the place where its environment is built and its command runs."""

import os
import shlex
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from task_agent import envs
from task_agent.backend import Job, PrepareFailed
from task_agent.backend.setup import Result
from task_agent.envs import cache_key
from task_agent.model.logs import Part
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import append
from task_agent_backends.containers import access, images, surroundings
from task_agent_backends.containers.containers import Containers, Lent
from task_agent_backends.containers.control import INSIDE, Control, command
from task_agent_backends.containers.engine import KILLED, Refused, Spec
from task_agent_backends.containers.habits import habits
from task_agent_backends.containers.options import EngineOptions
from task_agent_backends.containers.policy import Policy
from task_agent_backends.containers.values import Mount

# A build ends with the worker that holds its lock: that closes the other end of this pipe.
_WHILE_WORKER_LIVES = f"exec 3<{INSIDE}/worker; (read -r _ <&3; kill -KILL 0) & exec 3<&-\n"
# The daemon's variables that installers need to get out of this machine's network.
_WAY_OUT = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "UV_PYTHON_INSTALL_MIRROR")
_KEPT_OUTPUT_BYTES = 64 << 10


class Sandbox:
    """It is also the runner that `envs.prepare` takes."""

    def __init__(self, containers: Containers, options: EngineOptions, job: Job, needs_server: bool = True) -> None:
        """Checks what the task asks for, then gets the image."""
        self.containers, self.engine, self.options, self.job = containers, containers.engine, options, job
        self._paths = containers.context.paths
        inherited = os.environ if job.queue.inherited is None else job.queue.inherited
        policy = Policy(options, containers.context.name, {**inherited, **job.queue.environment}, job.setup.say)
        choice = policy.choose(job.spec.container)
        self.scripts = choice.scripts
        self.way_out = {name: value for name, value in inherited.items() if name.upper() in _WAY_OUT}
        self._users_folders = surroundings.users_folders(job, policy, self._paths)
        spec = surroundings.from_arguments(choice, job, options, inherited)
        if needs_server:
            surroundings.reach_server(spec, self.engine, job)

        pull = spec.pop("pull", options.pull)
        self.image = images.obtain(self.engine, choice.image, "never" if options.pull == "never" else pull, job.setup)
        job.setup.record(image=choice.image)
        self.spec = surroundings.with_image(spec, self.image)
        chosen = self.spec.pop("entrypoint", None)
        self.entrypoint = self.image.entrypoint if chosen is None else [chosen] if chosen else []
        containers.clear(job.attempt)  # after a worker that died here
        containers.lend(job.attempt, Lent(self.image.id))
        self.habits = habits(containers, job, self.spec, self.entrypoint)
        if not self.habits.passes_command:
            job.setup.say(f"the entry point {self.entrypoint[0]} is left out: it does not run the command it is given")
            self.entrypoint = []

        path = self.spec["environment"].get("PATH")
        self.identity = cache_key(self.image.id, self.habits, self.entrypoint, self.scripts, path)

    def run(self, argv: Sequence[str], mounts: Sequence[envs.Mount]) -> Result:
        """Runs a step of the setup in a container of its own, after the setup scripts."""
        attempt, log = self.job.attempt, self.job.folder.log(Part.SETUP)
        control, name = self.containers.control(attempt, "setup"), self.containers.name(attempt, "setup")
        control.create(f"{_WHILE_WORKER_LIVES}exec {shlex.join(argv)}", self.job.cwd, self.scripts)
        spec = self._furnish(control, log, mounts)
        for key in ("ports", "pid_mode"):
            spec.pop(key, None)
        spec["environment"] = self.way_out | spec["environment"]
        offset = self.open_log(Part.SETUP).stat().st_size
        with open(control.put_pipe("worker"), "r+b", buffering=0):
            try:
                self.engine.create(name, spec)
                code = self.run_to_end(name)
            finally:
                self.containers.clear(attempt)
        self.containers.lend(attempt, Lent(self.image.id))
        if "ready" not in control.record():
            raise PrepareFailed(never_ready(code))
        with log.open("rb") as file:
            file.seek(max(offset, log.stat().st_size - _KEPT_OUTPUT_BYTES))
            return Result(code, b"", file.read().decode(errors="replace"))

    def spawn(self, argv: Sequence[str], mounts: Sequence[envs.Mount]) -> None:
        work = (self.image.id, argv, self.binds(mounts))
        threading.Thread(target=self.containers.in_background, args=work, daemon=True).start()

    def for_task(self, body: str, mounts: Sequence[envs.Mount], python: str) -> Spec:
        """`body` is shell code that ends by becoming the command. `python` is any interpreter of the container."""
        control = self.containers.control(self.job.attempt)
        control.create(body, self.job.cwd, self.scripts)
        control.add_task_files(python)
        return self._furnish(control, self.job.folder.log(Part.TASK), mounts)

    def open_log(self, part: Part) -> Path:
        append(log := self.job.folder.log(part), b"")
        self.open_to_user(log)
        return log

    def run_to_end(self, name: str) -> int:
        self.start(name)
        images.cancellable(self.job.setup, lambda: self.engine.wait(name))
        state = self.engine.state(name)
        return state.code if state else KILLED

    def start(self, name: str) -> None:
        try:
            self.engine.start(name)
        except Refused as error:
            for_gpus = self.job.gpus and any(word in error.message.lower() for word in ("gpu", "nvidia"))
            raise PrepareFailed(error.message, self.engine.gpu_hint if for_gpus else "") from error

    def binds(self, mounts: Iterable[envs.Mount]) -> list[Mount]:
        return [Mount("bind", self._visible(mount), str(mount.path), not mount.writable) for mount in mounts]

    def open_to_user(self, *paths: Path) -> None:
        if not self.habits.unhindered:
            for path in paths:
                access.grant(path, self.habits.host_uid)

    def _visible(self, mount: envs.Mount) -> str:
        """An agent in a container has tools that the engine cannot see. They are copied to where it can."""
        path = mount.path
        if mount.writable or not self.options.host_paths or any(map(path.is_relative_to, self.options.host_paths)):
            return str(path)
        copy = self.job.folder.scratch / "tools" / path.relative_to("/")
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copytree(path, copy) if path.is_dir() else shutil.copy(path, copy)
        return str(copy)

    def _furnish(self, control: Control, log: Path, wanted: Sequence[envs.Mount]) -> Spec:
        """Adds the attempt's folders at their own paths, and the variables that go with them."""
        variables = dict(self.spec["environment"])
        if not (home := self.habits.home):
            home = str(self.job.folder.private / "home")
            Path(home).mkdir(exist_ok=True)
            variables = {"USER": "task", **variables, "HOME": home}  # without a name, getpass.getuser() raises
        if self.habits.host_uid != os.geteuid() and "GIT_CONFIG_SYSTEM" not in self.image.environment:
            # git refuses a repository that belongs to another user.
            control.put("gitconfig", b"[include]\npath = /etc/gitconfig\n[safe]\ndirectory = *\n")
            variables.setdefault("GIT_CONFIG_SYSTEM", f"{INSIDE}/gitconfig")
        caches = {name: self._cache(name, path) for name, path in self.options.caches.items()}
        mounts = [*control.mounts(log), *self._lend(wanted, list(caches.values())), *self._files(control, home)]
        mounts = [*self.spec["mounts"], *map(self.containers.outside, [*self._users_folders, *mounts])]
        return {
            **self.spec,
            "entrypoint": command(self.habits.shell, self.entrypoint),
            "environment": variables | {name: str(path) for name, path in caches.items()},
            "mounts": list({os.path.normpath(mount.target): mount for mount in mounts}.values()),
        }

    def _lend(self, wanted: Sequence[envs.Mount], caches: list[Path]) -> list[Mount]:
        """Lets the image's user into the agent's folders, and notes where to look for what that user writes."""
        job, theirs = self.job, [mount.target for mount in self._users_folders]
        wanted = [mount for mount in wanted if not any(map(mount.path.is_relative_to, theirs))]
        own = [job.folder.tree, job.folder.private]
        own += [mount.path for mount in wanted if mount.writable]
        shared = [*(mount.target for mount in self._users_folders if not mount.read_only), *map(str, caches)]
        lent = Lent(self.image.id, list(map(str, own)), shared, self.habits.host_uid, time.time() - 1)
        self.containers.lend(job.attempt, lent)
        closed = [mount.path for mount in wanted if not mount.path.stat().st_mode & stat.S_IROTH]
        self.open_to_user(*own, *caches, *closed)
        return self.binds([*wanted, *(envs.Mount(path, writable=True) for path in (*own, *caches))])

    def _files(self, control: Control, home: str) -> Iterator[Mount]:
        """Copies, which the image's user can read whatever the originals' modes are."""
        for number, (target, source) in enumerate(self.options.files.items()):
            try:
                copy = control.put(f"file-{number}", Path(source).expanduser().read_bytes())
            except OSError as error:
                raise PrepareFailed(f"{source} cannot be put into the container: {error.strerror}") from error
            yield Mount("bind", str(copy), os.path.join(home, target.removeprefix("~/")), read_only=True)

    def _cache(self, name: str, chosen: str) -> Path:
        entry = CacheEntry.of(self._paths.cache, "data", name)
        path = Path(chosen).expanduser().absolute() if chosen else entry.path
        if not chosen:
            with self.job.setup.lock(entry.lock, f"the cache {name}", shared=True):
                entry.pin(self.job.folder)
        path.mkdir(parents=True, exist_ok=True)
        return path


def never_ready(code: int) -> str:
    return f"the setup script or the image's entry point ended with code {code}; its output is above"
