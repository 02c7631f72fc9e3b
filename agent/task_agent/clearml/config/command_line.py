"""Translating a clearml-agent command line into the keys of queue files."""

import os
import re
import shlex
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from task_agent.clearml.config.conf import Conf, is_flag_with_value, read_conf
from task_agent.clearml.config.translate import translate
from task_agent.config.tree import Tree, merge, put
from task_agent.model.errors import InvalidSpec
from task_agent.node.environment import without_daemon_variables

UNLIMITED_SERVICES = 1000


@dataclass(frozen=True)
class Flags:
    """The values of clearml-agent's flags. A flag that takes several values is None if it was not given."""

    config_file: str | None = None
    queue: Sequence[str] | None = None
    gpus: str | None = None
    cpu_only: bool = False
    docker: Sequence[str] | None = None
    podman: Sequence[str] | None = None
    git_user: str | None = None
    git_pass: str | None = None
    log_level: str | None = None
    optimize: int = 0
    standalone_mode: bool = False
    order_fairness: bool = False
    create_queue: bool = False
    services_mode: Sequence[str] | None = None
    dynamic_gpus: bool = False
    uptime: Sequence[str] | None = None
    downtime: Sequence[str] | None = None
    child_report_tags: Sequence[str] | None = None


class CommandLine:
    """This process's command line, combined with its clearml.conf and its environment variables.

    `backend` is the container engine that the flags select, if any.
    `machine_gpus` lists this machine's GPUs. It is called only if neither flags nor variables name any.
    """

    def __init__(self, flags: Flags, backend: str | None, machine_gpus: Callable[[], Sequence[str]]) -> None:
        if flags.dynamic_gpus and flags.services_mode is not None:
            raise InvalidSpec("--dynamic-gpus and --services-mode are both given", "run a daemon command for each")
        self.flags = flags
        self.backend = backend
        self.conf = _with_flags(read_conf(flags.config_file, os.environ), flags)
        self.gpus = self._choose_gpus(machine_gpus)
        if flags.dynamic_gpus and not self.gpus:
            raise InvalidSpec("--dynamic-gpus has no GPUs to hand out", "name them, as in --gpus 0-3")
        # Without --queue, as with `--queue ""`, the server's default queue is served.
        self._gpus_by_queue = dict(self._parse_queue(text) for text in flags.queue or [""])

    @property
    def queue_names(self) -> tuple[str, ...]:
        return tuple(name or "default" for name in self._gpus_by_queue)

    def worker_id(self, cpu_slot: int = 0) -> str:
        """Return the worker id that clearml-agent would use, so that `--stop ID` and the web UI keep their names."""
        if explicit := self.conf.text("agent.worker_id"):
            return explicit
        host = self.conf.text("agent.worker_name") or socket.gethostname()
        if not self.gpus:
            return f"{host}:cpu:{cpu_slot}"
        if self.flags.dynamic_gpus:
            return f"{host}:dgpu{self.flags.gpus or ','.join(self.gpus)}"
        return f"{host}:gpu{','.join(self.gpus)}"

    def queue_keys(self, cpu_worker: str) -> dict[str, Tree]:
        """Return the keys that differ from queue to queue, by the queue's name on the server."""
        queues = {}
        for position, (name, (least, most)) in enumerate(self._gpus_by_queue.items()):
            keys: Tree = {"source": "clearml", "clearml": {"queue": name} if name else {"default_queue": True}}
            if self.flags.dynamic_gpus:
                keys.update(gpu_pool=list(self.gpus), gpus_per_task=least)
                if most > least:
                    keys["max_gpus_per_task"] = most
            elif self.gpus:
                keys["gpu_groups"] = [",".join(self.gpus)]
            else:
                keys.update(gpu_groups=[], cpu_worker=cpu_worker)
            if position and not self.flags.order_fairness:
                keys["priority"] = -position  # the first queues of all command lines have equal priority
            if self.flags.create_queue:
                keys["clearml"]["create_queue"] = True
            if self.flags.services_mode is not None:
                keys["clearml"]["services"] = True
                keys["slots"] = _services(self.flags.services_mode)
            queues[name or "default"] = keys
        return queues

    def shared_keys(self) -> Tree:
        """Return the keys that all of the queues share, from clearml.conf, variables and flags."""
        variables = {"CLEARML_LOG_LEVEL": self.flags.log_level, "PYTHONOPTIMIZE": self.flags.optimize}
        environment = {name: str(value) for name, value in variables.items() if value}
        keys = merge({"backend": "venv", **translate(self.conf, self.backend)}, {"environment": environment})
        if self.conf.files:
            keys["clearml"]["config_file"] = str(self.conf.files[-1])
        if self.flags.dynamic_gpus and "worker_id" in keys["clearml"]:  # each group needs an id of its own
            keys["clearml"]["worker_name"] = keys["clearml"].pop("worker_id")
        return keys

    def inherited(self) -> dict[str, str]:
        """Return the environment that the tasks of this command line inherit."""
        return without_daemon_variables(self.conf.environment)

    def _choose_gpus(self, machine_gpus: Callable[[], Sequence[str]]) -> tuple[str, ...]:
        flags, environment = self.flags, self.conf.environment
        if flags.cpu_only and flags.gpus:
            raise InvalidSpec("--gpus and --cpu-only are both given", "keep one")
        if flags.cpu_only or (flags.services_mode is not None and not flags.gpus):
            return ()
        # A pod's GPUs are numbered from 0 whatever the host calls them, and the pod may use them all.
        in_pod = "KUBERNETES_SERVICE_HOST" in environment and not flags.dynamic_gpus
        text = None if in_pod else flags.gpus
        if text is None:
            text = environment.get("CUDA_VISIBLE_DEVICES")
        if text is None and self.backend:
            text = environment.get("NVIDIA_VISIBLE_DEVICES")
        return tuple(machine_gpus()) if text is None or text.lower() == "all" else _gpu_list(text)

    def _parse_queue(self, text: str) -> tuple[str, tuple[int, int]]:
        """Parse one value of --queue into the queue's name, and the least and most GPUs of each task."""
        if not self.flags.dynamic_gpus or "=" not in text:
            return text, (1, 1)
        name, _, count = text.rpartition("=")
        match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", count.strip())
        if not match or not int(match[1]) <= min(int(match[2] or match[1]), len(self.gpus)):
            hint = f"write NAME=N or NAME=LEAST-MOST, in whole GPUs from 1 to {len(self.gpus)}"
            raise InvalidSpec(f"--queue {text}: {count} is not a number of GPUs that a task can get", hint)
        return name.strip(), (int(match[1]), min(int(match[2] or match[1]), len(self.gpus)))


def _with_flags(conf: Conf, flags: Flags) -> Conf:
    """Override the keys of `conf` with the flags that mean the same, and return it."""
    image, *arguments = flags.docker or flags.podman or [""]  # the first word may hold arguments too
    arguments = [word if is_flag_with_value(word) else shlex.quote(word) for word in arguments]
    overrides = {
        "agent.git_user": flags.git_user,
        "agent.git_pass": flags.git_pass,
        "agent.standalone_mode": flags.standalone_mode,
        "agent.default_docker.image": image and " ".join([image, *arguments]),
    }
    for key, value in overrides.items():
        if value:
            put(conf.tree, key, value)
    if flags.uptime or flags.downtime:
        put(conf.tree, "agent.uptime", list(flags.uptime or ()))
        put(conf.tree, "agent.downtime", list(flags.downtime or ()))
    if flags.child_report_tags:
        conf.environment["CLEARML_WORKER_TAGS"] = shlex.join(flags.child_report_tags)
    return conf


def _gpu_list(text: str) -> tuple[str, ...]:
    """Parse a list of GPUs, such as "0,1", "0-3" or "none"."""
    if text.strip().lower() in ("", "none", "void", "-1", "nodevfiles"):
        return ()
    gpus: list[str] = []
    for part in map(str.strip, text.split(",")):
        span = re.fullmatch(r"(\d{1,3})-(\d{1,3})", part)
        if span and int(span[1]) <= int(span[2]):
            gpus += map(str, range(int(span[1]), int(span[2]) + 1))
        elif re.fullmatch(r"\d+(:\d+)?|(GPU|MIG)-[\w/-]+", part):
            gpus.append(part)
        else:
            raise InvalidSpec(f"{text!r} names no GPUs", "write --gpus 0,1 or 0-3, 0:1 for MIG, UUIDs, or all")
    return tuple(dict.fromkeys(gpus))


def _services(words: Sequence[str]) -> int:
    """Parse the value of --services-mode: the most tasks that may run at once."""
    limit = " ".join(words)
    if not re.fullmatch(r"\d*", limit):
        raise InvalidSpec(f"--services-mode {limit}: this is not a number", "give the most tasks to run at once")
    return int(limit or 0) or UNLIMITED_SERVICES
