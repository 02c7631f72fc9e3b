"""Choosing a task's image and arguments from what it asks for and what its queue allows."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from task_agent.backend import ContainerRequest, InvalidSpec, Setup, secrets_in
from task_agent_backends.images.arguments import FLAGS, Argument, long_name, parse, parse_argument, parse_setting
from task_agent_backends.images.options import ImageOptions, check_image_name
from task_agent_backends.images.values import ContainerMount

_WITHOUT_EFFECT = {
    "--gpus": "a task gets the GPUs that are leased to it",
    "--name": "the agent names its containers",
    "--workdir": "a task starts in its own working folder",
}


class Choice(NamedTuple):
    """What a task's container gets."""

    image: str
    arguments: list[Argument]  # every --env has a value, no --env-file is left, and bind sources are resolved
    scripts: tuple[str, ...]  # the queue's, then the task's

    @property
    def variables(self) -> dict[str, str]:
        """The variables among the arguments, to be passed to `Job.compose` as its `defaults`."""
        return dict(argument.value for argument in self.arguments if argument.flag == "--env")


class Policy(NamedTuple):
    """A queue's rules for containers. The queue's own arguments are trusted, and a task's are checked."""

    options: ImageOptions
    section: str  # the name of the queue's section, for messages
    host_environment: Mapping[str, str]
    say: Callable[[str], None]
    resolve: Callable[[str], str] = os.path.realpath  # os.path.normpath where the paths are another machine's

    def choose(self, asked: ContainerRequest) -> Choice:
        """Merge a task's request with the queue's settings. Raise InvalidSpec for what the queue does not allow."""
        options = self.options
        if options.ignore_task_image and (asked.image or asked.arguments):
            self.say(f"the task's image and arguments are not used, because of {self.section}.ignore_task_image")
            asked = ContainerRequest(setup_script=asked.setup_script)
        image = self._choose_image(asked.image.strip())
        own = parse_setting(options.arguments) + parse_setting(() if asked.image.strip() else options.image_arguments)
        arguments = [resolved for argument in own for resolved in self._resolve_argument(argument, trusted=True)]
        protected = {long_name(flag) for flag in options.protect_arguments} & {argument.flag for argument in own}
        if protected & {"--cpus", "--cpu-quota"}:  # two ways to write one limit
            protected |= {"--cpus", "--cpu-quota", "--cpu-period"}
        for argument in parse(asked.arguments):
            if any((argument.flag, argument.value) == (given.flag, given.value) for given in own):
                continue  # as in the clone of a task that was given the queue's arguments
            if argument.flag in protected:
                self.say(f"the task's {argument.flag} is not used: the queue sets it")
            else:
                self._check_allowed(argument)
                arguments += self._resolve_argument(argument, trusted=False)
        for flag in sorted(_WITHOUT_EFFECT.keys() & {argument.flag for argument in arguments}):
            self.say(f"{flag} has no effect: {_WITHOUT_EFFECT[flag]}")
        scripts = (script.replace("\r\n", "\n") for script in (options.setup_script, asked.setup_script))
        return Choice(image, arguments, tuple(script.removeprefix("\ufeff") for script in scripts if script.strip()))

    def allowed_path(self, path: str, read_only: bool) -> str:
        """Check a path against `allow_mounts`, and return it resolved. Mount that: a link could be changed later."""
        real = self.resolve(path)
        for allowed in self.options.allow_mounts:
            root = os.path.expanduser(allowed.removesuffix(":ro"))
            suits = read_only or not allowed.endswith(":ro")
            if suits and root.startswith("/") and Path(real).is_relative_to(self.resolve(root)):
                return real
        what = repr(path) if real == path else f"{path!r}, which is {real!r}"
        raise self._refusal(f"{'read' if read_only else 'write to'} {what}", f'allow_mounts = ["{real}"]')

    def _refusal(self, what: str, setting: str) -> InvalidSpec:
        return InvalidSpec(
            f"a task on this queue may not {what}", f"the queue's file can allow it: {self.section}.{setting}"
        )

    def _choose_image(self, asked: str) -> str:
        if not (asked or self.options.image):
            hint = f"give it one (--image), or set {self.section}.image in the queue's file"
            raise InvalidSpec("the task names no image, and its queue has no default", hint)
        image = check_image_name(asked or self.options.image)
        names = (image, re.sub(r"(:[^/@]*)?(@.*)?$", "", image, count=1))
        if image != self.options.image and not any(
            fnmatchcase(name, pattern) for name in names for pattern in self.options.allow_images
        ):
            raise self._refusal(f"use the image {image}", f'allow_images = ["{image}"]')
        return image

    def _check_allowed(self, argument: Argument) -> None:
        options, flag = self.options, argument.flag
        if flag in map(long_name, options.forbid_arguments):
            raise InvalidSpec(f"a task on this queue may not use {flag}", f"see {self.section}.forbid_arguments")
        forms = (flag, f"{flag}={argument.text}", *(["-e"] if flag == "--env" else []))
        if options.argument_filters and not any(re.match(p, form) for p in options.argument_filters for form in forms):
            raise self._refusal(f"use {flag}", f'argument_filters = ["^{flag}$"]')
        if reaches_host(argument) and not (options.allow_privileged or flag in map(long_name, options.allow_arguments)):
            raise self._refusal(f"use {argument}", f'allow_privileged = true, or allow_arguments = ["{flag}"]')

    def _resolve_argument(self, argument: Argument, trusted: bool) -> Iterator[Argument]:
        """Fill in this machine's variables and paths, as far as the argument's author may see them."""
        value = argument.value
        if argument.flag == "--env":
            yield from self._resolve_variable(argument, trusted or self.options.allow_host_environment)
        elif argument.flag == "--env-file":
            path = self._host_path(value, True, trusted)
            try:
                lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
            except (OSError, UnicodeError) as error:
                raise InvalidSpec(f"--env-file {value!r} cannot be read: {error}") from None
            for line in map(str.lstrip, lines):
                if line and not line.startswith("#"):
                    variable = parse_argument("--env", line)
                    yield from [variable] if "=" in line else self._resolve_argument(variable, trusted)
        elif isinstance(value, ContainerMount) and value.kind == "bind":
            if not trusted and {"z", "Z", "shared", "rshared"} & {*value.options} and not self.options.allow_privileged:
                raise self._refusal(f"change the host's labels or mounts with {argument}", "allow_privileged = true")
            source = self._host_path(value.source, value.read_only, trusted)
            yield argument._replace(value=value._replace(source=source))
        else:
            if isinstance(value, ContainerMount) and value.source and not trusted:
                names = (value.source, f"{value.source}:ro") if value.read_only else (value.source,)
                if not any(name in self.options.allow_mounts for name in names):
                    raise self._refusal(f"mount the volume {value.source}", f'allow_mounts = ["{value.source}"]')
            yield argument

    def _resolve_variable(self, argument: Argument, sees_host: bool) -> Iterator[Argument]:
        name, value = argument.value
        if value is not None:
            yield argument._replace(value=(name, self._expand(value))) if sees_host else argument
        elif not sees_host:
            raise self._refusal(f"read the agent's variable {name}", "allow_host_environment = true")
        elif name in self.host_environment:
            yield argument._replace(value=(name, self.host_environment[name]))

    def _expand(self, text: str) -> str:
        return re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda m: self.host_environment.get(m[1] or m[2], m[0]), text)

    def _host_path(self, written: str, read_only: bool, trusted: bool) -> str:
        path = os.path.expanduser(self._expand(written)) if trusted else written
        if not path.startswith("/"):
            raise InvalidSpec(f"the container's arguments name {written!r}, which is no absolute path")
        return self.resolve(path) if trusted else self.allowed_path(path, read_only)


def mask_variables(setup: Setup, options: ImageOptions, choice: Choice, variables: Mapping[str, str]) -> None:
    """Mask the secrets among the container's arguments, and the `variables` that `hide_variables` names."""
    setup.secret(*secrets_in(choice.variables), *(variables.get(name, "") for name in options.hide_variables))


def reaches_host(argument: Argument) -> bool:
    """Return whether an argument other than a mount gives access to the host.

    The host's network and IPC do not count, since distributed training commonly needs them.
    """
    match argument.flag, argument.value:
        case ("--privileged", False) | ("--runtime", "nvidia" | "runc" | "crun"):
            return False
        case "--security-opt", "no-new-privileges" | "no-new-privileges:true" | "no-new-privileges=true":
            return False
        case "--runtime", _:
            return True
        case "--network" | "--ipc", mode:
            return not re.fullmatch(r"[\w.-]+", mode)  # container:NAME, ns:PATH, and options of podman's networks
    return FLAGS[argument.flag].privileged
