"""An attempt's image with all its settings, from which the containers for its setup and its command are made."""

import os
import shlex
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from task_agent import envs
from task_agent.backend import GpuNumbering, Job, Launch, LaunchSpec, Part, PrepareFailed, ToolResult
from task_agent_backends.containers import access, container_spec, pulling
from task_agent_backends.containers.control import INSIDE, ControlFolder, init_command
from task_agent_backends.containers.engine import KILLED, ContainerSpec, EngineError
from task_agent_backends.containers.image_probe import probe_image
from task_agent_backends.containers.manager import ContainerManager, WritableMounts
from task_agent_backends.containers.options import EngineOptions
from task_agent_backends.images.policy import Policy, mask_variables
from task_agent_backends.images.values import ContainerMount

# A build ends with the worker that holds its lock: the worker's death closes the other end of this pipe.
_DIE_WITH_WORKER = f"exec 3<{INSIDE}/worker; (read -r _ <&3; kill -KILL 0) & exec 3<&-\n"
# The daemon's variables that installers need to get out of this machine's network.
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "UV_PYTHON_INSTALL_MIRROR")
_SSH_SOCKET = "/run/ssh-agent.sock"
_KEPT_OUTPUT_BYTES = 64 << 10


class Sandbox:
    """Makes an attempt's containers. It is also the `ContainerRunner` in which `envs.prepare` builds the environment.

    Creating one checks the task's request against the queue's policy, pulls the image if need be, and probes it.

    Attributes:
        spec: What all of the attempt's containers have in common.
        entrypoint: The entry point that runs their commands. Empty if there is none, or if it is left out.
        scripts: The setup scripts, which run before each of their commands.
    """

    entrypoint: list[str]

    def __init__(
        self, containers: ContainerManager, options: EngineOptions, job: Job, needs_server: bool = True
    ) -> None:
        self.containers, self.engine, self.options, self.job = containers, containers.engine, options, job
        of_daemon = os.environ if job.queue.inherited is None else job.queue.inherited
        self.proxy_variables = {name: value for name, value in of_daemon.items() if name.upper() in _PROXY_VARIABLES}
        policy = Policy(options, containers.context.name, {**of_daemon, **job.queue.environment}, job.setup.say)
        choice = policy.choose(job.spec.container)
        self.scripts = choice.scripts

        self.spec = container_spec.from_arguments(choice.arguments, job, options)
        self._defaults = choice.variables
        image_variable = job.conventions.image_variable
        self._overrides = {image_variable: choice.image} if image_variable else {}
        if options.forward_ssh_agent:
            self._forward_ssh_agent(of_daemon.get("SSH_AUTH_SOCK", ""))
        self._launch = self.compose()
        mask_variables(job.setup, options, choice, self._launch.variables)
        container_spec.add_launch(self.spec, self._launch, job, options)
        self._external_mounts = container_spec.external_mounts(self._launch, policy, containers.context.paths)
        if needs_server:
            container_spec.make_server_reachable(self.spec, self.engine, job)

        self._add_image(choice.image)
        containers.clear(job.attempt)  # after a worker that died here
        containers.record_mounts(job.attempt, WritableMounts(self.image.id))
        self.probe = probe_image(containers, job, self.spec, self.entrypoint)
        if not self.probe.passes_command:
            job.setup.say(f"the entry point {self.entrypoint[0]} is left out: it does not run the command it is given")
            self.entrypoint = []

        path = self.spec["environment"].get("PATH")
        self.identity = envs.cache_key(self.image.id, self.probe, self.entrypoint, self.scripts, path)

    def compose(self, base: Mapping[str, str] | None = None, overrides: Mapping[str, str] | None = None) -> LaunchSpec:
        """Return the launch in this image. `base` adds the weakest variables, and `overrides` outranks the task's."""
        launch = Launch(self.job.spec.command.argv("python"), {**self._overrides, **(overrides or {})})
        numbering = GpuNumbering.PRIVILEGED if self.spec.get("privileged") else GpuNumbering.CONTAINER
        return self.job.compose(launch, base=base or {}, defaults=self._defaults, numbering=numbering)

    def run(self, argv: Sequence[str], mounts: Sequence[envs.Mount]) -> ToolResult:
        """Run a step of the setup in a container of its own, after the setup scripts."""
        attempt, log = self.job.attempt, self.job.folder.log(Part.SETUP)
        control, name = self.containers.control(attempt, "setup"), self.containers.name(attempt, "setup")
        control.create(f"{_DIE_WITH_WORKER}exec {shlex.join(argv)}", self._launch.cwd, self.scripts)
        spec = self._complete_spec(control, log, mounts, self.proxy_variables)
        for key in ("ports", "pid_mode"):
            spec.pop(key, None)
        offset = self.open_log(Part.SETUP).stat().st_size
        with open(control.put_pipe("worker"), "r+b", buffering=0):
            try:
                self.engine.create(name, spec)
                code = self.run_to_end(name)
            finally:
                self.containers.clear(attempt)
        self.containers.record_mounts(attempt, WritableMounts(self.image.id))
        if "ready" not in control.notes():
            raise PrepareFailed(never_ready_message(code))
        with log.open("rb") as file:
            file.seek(max(offset, log.stat().st_size - _KEPT_OUTPUT_BYTES))
            return ToolResult(code, b"", file.read().decode(errors="replace"))

    def spawn(self, argv: Sequence[str], mounts: Sequence[envs.Mount]) -> None:
        """Start a command in a container that outlives the attempt, and return at once."""
        work = (self.image.id, argv, self.binds(mounts))
        threading.Thread(target=self.containers.run_in_background, args=work, daemon=True).start()

    def task_spec(self, body: str, mounts: Sequence[envs.Mount], python: str) -> ContainerSpec:
        """Write the control folder of the task's own container, and return that container's spec.

        Args:
            body: Shell code that ends by executing the command.
            mounts: The folders of the task's environment.
            python: Any interpreter in the container. It copies the output to the log.
        """
        control = self.containers.control(self.job.attempt)
        control.create(body, self._launch.cwd, self.scripts)
        control.add_task_files(python)
        return self._complete_spec(control, self.job.folder.log(Part.TASK), mounts, {})

    def open_log(self, part: Part) -> Path:
        """Create a log that the image's user can write to, and return its path."""
        log = self.job.folder.log(part)
        log.touch(0o600)
        self.grant_access(log)
        return log

    def run_to_end(self, name: str) -> int:
        """Start a container, wait for it, and return its exit code."""
        self.start(name)
        self.job.setup.wait_for(lambda: self.engine.wait(name))
        state = self.engine.state(name)
        return state.code if state else KILLED

    def start(self, name: str) -> None:
        try:
            self.engine.start(name)
        except EngineError as error:
            for_gpus = self.job.gpus and any(word in error.message.lower() for word in ("gpu", "nvidia"))
            raise PrepareFailed(error.message, self.engine.gpu_hint if for_gpus else "") from error

    def binds(self, mounts: Iterable[envs.Mount]) -> list[ContainerMount]:
        """Return bind mounts that put these paths at the same paths in a container."""
        return [ContainerMount("bind", self._source_of(mount), str(mount.path), not mount.writable) for mount in mounts]

    def grant_access(self, *paths: Path) -> None:
        """Let the image's user use these files and folders of the agent's."""
        if not self.probe.has_agents_rights:
            for path in paths:
                access.grant(path, self.probe.host_uid)

    def _forward_ssh_agent(self, socket: str) -> None:
        if not os.path.exists(socket):
            raise PrepareFailed("forward_ssh_agent is set, but the daemon's SSH_AUTH_SOCK names no socket")
        self.spec["mounts"].append(ContainerMount("bind", socket, _SSH_SOCKET))
        self._overrides["SSH_AUTH_SOCK"] = _SSH_SOCKET

    def _add_image(self, name: str) -> None:
        """Get the image, and add what depends on it: the entry point, and its PYTHONPATH after the task's."""
        asked = self.spec.pop("pull", self.options.pull)
        pull = "never" if self.options.pull == "never" else asked
        self.image = pulling.get_image(self.engine, name, pull, self.job.setup)
        self.job.setup.record(image=name)
        self.entrypoint = self.image.entrypoint
        if "entrypoint" in self.spec:
            given = self.spec.pop("entrypoint")
            self.entrypoint = [given] if given else []
        if self.image.environment.get("PYTHONPATH"):
            paths = (self._defaults.get("PYTHONPATH"), self.image.environment["PYTHONPATH"])
            self._defaults["PYTHONPATH"] = ":".join(filter(None, paths))
        self.spec |= {"image": self.image.id, "environment": self.compose().variables}

    def _source_of(self, mount: envs.Mount) -> str:
        """Return the path to mount. An agent in a container copies its tools to where the engine sees them."""
        path = mount.path
        if mount.writable or not self.options.host_paths or any(map(path.is_relative_to, self.options.host_paths)):
            return str(path)
        copy = self.job.folder.scratch / "tools" / path.relative_to("/")
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy_path = shutil.copytree if path.is_dir() else shutil.copy
            copy_path(path, copy)
        return str(copy)

    def _complete_spec(
        self, control: ControlFolder, log: Path, wanted: Sequence[envs.Mount], base: Mapping[str, str]
    ) -> ContainerSpec:
        """Return the spec of one container: `spec` with the attempt's folders, and the variables that go with them."""
        caches = {name: self._cache_folder(name, path) for name, path in self.options.caches.items()}
        base, overrides = dict(base), {name: str(path) for name, path in caches.items()}
        home = self.probe.home
        if not home:
            home = overrides["HOME"] = str(self.job.folder.private / "home")
            Path(home).mkdir(exist_ok=True)
            base["USER"] = "task"  # without a name, getpass.getuser() raises
        if self.probe.host_uid != os.geteuid() and "GIT_CONFIG_SYSTEM" not in self.image.environment:
            # git refuses a repository that belongs to another user.
            control.put("gitconfig", b"[include]\npath = /etc/gitconfig\n[safe]\ndirectory = *\n")
            base["GIT_CONFIG_SYSTEM"] = f"{INSIDE}/gitconfig"
        ours = [
            *self._external_mounts,
            *control.mounts(log),
            *self._share_folders(wanted, list(caches.values())),
            *self._file_mounts(control, home),
        ]
        mounts = [*self.spec["mounts"], *map(self.containers.for_engine, ours)]
        return {
            **self.spec,
            "entrypoint": init_command(self.probe.shell, self.entrypoint),
            "environment": self.compose(base, overrides).variables,
            "mounts": list({os.path.normpath(mount.target): mount for mount in mounts}.values()),
        }

    def _share_folders(self, wanted: Sequence[envs.Mount], caches: list[Path]) -> list[ContainerMount]:
        """Let the image's user into the agent's folders, record which of them are writable, and return their mounts."""
        external = [mount.target for mount in self._external_mounts]
        wanted = [mount for mount in wanted if not any(map(mount.path.is_relative_to, external))]
        own = [*self._launch.folders, *(mount.path for mount in wanted if mount.writable)]
        shared = [*(mount.target for mount in self._external_mounts if not mount.read_only), *map(str, caches)]
        writable = WritableMounts(self.image.id, list(map(str, own)), shared, self.probe.host_uid, time.time() - 1)
        self.containers.record_mounts(self.job.attempt, writable)
        unreadable = [mount.path for mount in wanted if not mount.path.stat().st_mode & stat.S_IROTH]
        self.grant_access(*own, *caches, *unreadable)
        return self.binds([*wanted, *(envs.Mount(path, writable=True) for path in (*own, *caches))])

    def _file_mounts(self, control: ControlFolder, home: str) -> Iterator[ContainerMount]:
        """Yield mounts for the `files` setting. They are copies, so that the originals' modes do not matter."""
        for number, (target, source) in enumerate(self.options.files.items()):
            try:
                copy = control.put(f"file-{number}", Path(source).expanduser().read_bytes())
            except OSError as error:
                raise PrepareFailed(f"{source} cannot be put into the container: {error.strerror}") from error
            yield ContainerMount("bind", str(copy), os.path.join(home, target.removeprefix("~/")), read_only=True)

    def _cache_folder(self, name: str, configured: str) -> Path:
        if not configured:
            return self.job.setup.cache_folder(name)
        path = Path(configured).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
        return path


def never_ready_message(code: int) -> str:
    """Return the message for a container that ended before it reached its command."""
    return f"the setup script or the image's entry point ended with code {code}; its output is above"
