"""Pulling an image, with its progress in the log."""

import os
import time
from typing import Any

from task_agent.backend import PrepareFailed, Reason, Setup
from task_agent_backends.containers.engine import Engine, EngineError, Image

PROGRESS_EVERY_S = 5.0


class PullFailed(PrepareFailed):
    reason = Reason.IMAGE_PULL_FAILED


def get_image(engine: Engine, name: str, policy: str, setup: Setup) -> Image:
    """Return an image, after pulling it if the policy (`always`, `missing` or `never`) calls for that."""
    image = None if policy == "always" else engine.image(name)
    if image:
        return image
    if policy == "never":
        raise PullFailed(f"the image {name} is not on this machine", f"pull it, or change {engine.name}.pull")
    setup.phase("image")
    setup.say(f"pulling {name}")
    try:
        setup.wait_for(lambda: _pull(engine, name, setup))
    except EngineError as error:
        hint = f"check its name; for a private registry, run `{engine.name} login` as the agent's user"
        raise PullFailed(f"the image {name} cannot be pulled: {error.message}", hint) from error
    if image := engine.image(name):
        return image
    raise PullFailed(f"the image {name} was removed as soon as it was pulled")


def _pull(engine: Engine, name: str, setup: Setup) -> None:
    downloads: dict[str, dict[str, Any]] = {}
    shown_at = time.monotonic()
    for event in engine.pull(name, _login(engine, name, setup)):
        setup.check()
        progress = event.get("progressDetail")
        if not progress:
            setup.say(event.get("stream") or ": ".join(filter(None, (event.get("id"), event.get("status")))))
        elif event.get("status") == "Downloading":
            downloads[event["id"]] = progress
            if time.monotonic() - shown_at > PROGRESS_EVERY_S:
                shown_at = time.monotonic()
                have, total = (sum(d.get(key, 0) for d in downloads.values()) >> 20 for key in ("current", "total"))
                setup.say(f"downloaded {have} of {total} MiB")


def _login(engine: Engine, name: str, setup: Setup) -> dict[str, str] | None:
    """Return the login for an image's registry. It is read at each pull, so that a new one needs no restart."""
    from docker import auth, errors

    try:
        registry, _ = auth.resolve_repository_name(name)
        for path in filter(os.path.isfile, engine.login_files()):
            if found := auth.load_config(path).resolve_authconfig(registry):
                login = {key.lower(): value for key, value in found.items() if value}
                setup.secret(login.get("password", ""), login.get("identitytoken", ""))
                return login
    except errors.DockerException as error:
        raise EngineError(str(error)) from error
    return None
