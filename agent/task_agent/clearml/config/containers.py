"""Translating clearml.conf's container keys into the `docker` or `podman` section of a queue."""

import re
import shlex

from task_agent.clearml.config.conf import Conf
from task_agent.config.tree import Tree

ENGINES = ("docker", "podman")
STOCK_IMAGE = "nvidia/cuda:12.6.3-cudnn-runtime-ubuntu20.04"
_STOCK_CACHE = "~/.clearml/cache"
_OPENCV_LIBRARIES = ("libsm6", "libxext6", "libxrender-dev", "libglib2.0-0")
_TEMPLATE = re.compile(r"\$\{CLEARML_(TASK\.|USER|CONFIG\.|PROVIDERS_INFO|QUEUE_|PROJECT_|WORKER_ID)")


def container_keys(conf: Conf, engine: str, files: list[str]) -> Tree:
    """Return the engine's section. `files` holds the paths of the `files` section, as they are written there."""
    key = "agent.docker_args_allowed_port_range"
    if conf.value(key):
        raise conf.invalid(key, "ports are never remapped", "remove it, and give each task a port of its own")
    image, *image_arguments = _arguments(conf, "agent.default_docker.image") or [STOCK_IMAGE]
    labels = [f"--label={label}" for label in conf.words("CLEARML_AGENT_EXTRA_DOCKER_LABELS")]
    cache = "sdk.storage.cache.default_base_dir"
    has_own_cache = conf.text(cache, _STOCK_CACHE) != _STOCK_CACHE
    options: Tree = {
        "host": conf.text("DOCKER_HOST" if engine == "docker" else "CONTAINER_HOST"),
        "image": image,
        "image_arguments": image_arguments or _arguments(conf, "agent.default_docker.arguments"),
        "arguments": [*_arguments(conf, "agent.extra_docker_arguments"), *labels],
        "setup_script": _setup_script(conf),
        "ignore_task_image": conf.switch("agent.disable_task_docker_override"),
        "pull": conf.switch("agent.docker_force_pull") and "always",
        "argument_filters": _list(conf, "agent.docker_args_filters"),
        "forbid_arguments": conf.items("agent.forbidden_docker_args"),
        "protect_arguments": conf.items("agent.protected_docker_extra_args"),
        "allow_host_environment": conf.switch("agent.docker_allow_host_environ"),
        "hide_variables": [
            *conf.items("agent.hide_docker_command_env_vars.extra_keys"),
            *conf.words("CLEARML_AGENT_DOCKER_ARGS_HIDE_ENV"),
        ],
        "gpus_through": conf.switch("CLEARML_DOCKER_SKIP_GPUS_FLAG") and "environment",
        "python": conf.text("LOCAL_PYTHON"),
        "host_paths": _host_paths(conf),
        "files": {_in_container(conf, path): conf.absolute(path) for path in files},
        "caches": {"CLEARML_CACHE_DIR": conf.path(cache) if has_own_cache else ""},
    }
    options = {name: value for name, value in options.items() if value}
    if not conf.switch("agent.docker_args_extra_precedes_task", True):
        options["protect_arguments"] = []
    return options


def _in_container(conf: Conf, path: str) -> str:
    """Return where a file of the `files` section goes in a container, which has its own home folder."""
    below_home = re.fullmatch(r"(?:~|\$HOME|\$\{HOME\})/(.*)", path)
    return f"~/{conf.expand(below_home[1])}" if below_home else conf.absolute(path)


def _arguments(conf: Conf, key: str) -> list[str]:
    words = conf.words(key)
    if any(map(_TEMPLATE.search, words)):
        hint = "write the value out; a task can read its own id in CLEARML_TASK_ID"
        raise conf.invalid(key, "templates such as ${CLEARML_TASK.id} are not supported", hint)
    return words


def _list(conf: Conf, key: str) -> list[str]:
    return conf.words(key) if isinstance(conf.value(key), str) else conf.items(key)


def _setup_script(conf: Conf) -> str:
    lines = [*conf.items("agent.docker_preprocess_bash_script"), *conf.items("agent.docker_init_bash_script")]
    packages = conf.words("CLEARML_APT_INSTALL")
    if conf.switch("agent.docker_install_opencv_libs"):
        packages += _OPENCV_LIBRARIES
    if packages:
        lines.append(f"apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y {shlex.join(packages)}")
    lines += conf.items("agent.extra_docker_shell_script")
    # These scripts rely on continuing after a failure: they try apt-get, dnf and yum in turn.
    return "\n".join(["set +e", *lines, "true"]) if lines else ""


def _host_paths(conf: Conf) -> dict[str, str]:
    """For an agent that itself runs in a container, map a folder in it to that folder's path on the host."""
    for name in ("CLEARML_AGENT_K8S_HOST_MOUNT", "CLEARML_AGENT_DOCKER_HOST_MOUNT"):
        if mount := conf.text(name):
            host, _, inner = mount.partition(":")
            if not inner:
                raise conf.invalid(name, "expected two paths", "write HOST_PATH:PATH_IN_THIS_CONTAINER")
            return {inner: host}
    return {}
