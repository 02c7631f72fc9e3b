"""The options that every backend which runs images has in its section of a queue."""

import re

from task_agent.backend import InvalidSpec, Section
from task_agent_backends.images.arguments import parse_setting

_REFERENCE = re.compile(
    r"((?:[\w.-]+|\[[\da-f:]+\])(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]{0,127})?(@\w+:[0-9a-f]{32,})?", re.ASCII
)


def check_image_name(image: str) -> str:
    """Return the name if it is a valid image reference, and raise InvalidSpec if not."""
    if not _REFERENCE.fullmatch(image) or re.search(r"\.\.|//|/$", image):
        raise InvalidSpec(f"{image!r} is no image name", "write it like python:3.12, with no quotes or arguments")
    return image


class ImageOptions(Section, frozen=True):
    """The default image and arguments, and what a task may ask for. docs/containers.md describes each key."""

    image: str = ""
    image_arguments: str | tuple[str, ...] = ()  # only for tasks that name no image
    arguments: str | tuple[str, ...] = ()
    setup_script: str = ""
    ignore_task_image: bool = False
    allow_images: tuple[str, ...] = ("*",)
    allow_mounts: tuple[str, ...] = ()
    allow_privileged: bool = False
    allow_arguments: tuple[str, ...] = ()
    allow_host_environment: bool = False
    hide_variables: tuple[str, ...] = ()  # masked in the log, besides those whose names look secret
    forbid_arguments: tuple[str, ...] = ()
    argument_filters: tuple[str, ...] = ()
    protect_arguments: tuple[str, ...] = (
        *("--privileged", "--security-opt", "--network", "--ipc", "--user", "--read-only"),
        *("--memory", "--memory-swap", "--cpus", "--cpu-quota", "--cpu-period", "--cpuset-cpus", "--pids-limit"),
    )

    def __post_init__(self) -> None:
        try:
            parse_setting(self.arguments)
            parse_setting(self.image_arguments)
            if self.image:
                check_image_name(self.image)
            for pattern in self.argument_filters:
                re.compile(pattern)
        except InvalidSpec as error:
            raise ValueError("; ".join(filter(None, (error.message, error.hint)))) from None
        except re.error as error:
            raise ValueError(f"argument_filters: {error.pattern!r} is no regular expression: {error}") from None
