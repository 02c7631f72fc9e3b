"""Getting an image onto this machine."""

import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from task_agent.backend import PrepareFailed, Reason
from task_agent.backend.setup import Setup
from task_agent.threads import in_background
from task_agent_backends.containers.engine import Engine, Image, Refused

PROGRESS_EVERY_S = 5.0


class PullFailed(PrepareFailed):
    reason = Reason.IMAGE_PULL_FAILED


def cancellable(setup: Setup, call: Callable[[], object], timeout_s: float = float("inf")) -> bool:
    """Makes a call that blocks on the engine, and says whether it ended in time. It is left behind on a cancel."""
    done = in_background(call)
    deadline = time.monotonic() + timeout_s
    while not wait([done], 0.05).done:
        setup.check()
        if time.monotonic() > deadline:
            return False
    done.result()
    return True


def obtain(engine: Engine, name: str, policy: str, setup: Setup) -> Image:
    if policy != "always" and (image := engine.image(name)):
        return image
    if policy == "never":
        raise PullFailed(f"the image {name} is not on this machine", f"pull it, or change {engine.name}.pull")
    setup.phase("image")
    setup.say(f"pulling {name}")
    try:
        cancellable(setup, lambda: _pull(engine, name, setup))
    except Refused as error:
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
        if not (progress := event.get("progressDetail")):
            setup.say(event.get("stream") or ": ".join(filter(None, (event.get("id"), event.get("status")))))
        elif event.get("status") == "Downloading":
            downloads[event["id"]] = progress
            if time.monotonic() - shown_at > PROGRESS_EVERY_S:
                shown_at = time.monotonic()
                have, total = (sum(d.get(key, 0) for d in downloads.values()) >> 20 for key in ("current", "total"))
                setup.say(f"downloaded {have} of {total} MiB")


def _login(engine: Engine, name: str, setup: Setup) -> dict[str, str] | None:
    """Read for each pull, so that a new login needs no restart."""
    from docker import auth, errors

    try:
        registry, _ = auth.resolve_repository_name(name)
        for path in filter(os.path.isfile, engine.login_files()):
            if found := auth.load_config(path).resolve_authconfig(registry):
                login = {key.lower(): value for key, value in found.items() if value}
                setup.secret(login.get("password", ""), login.get("identitytoken", ""))
                return login
    except errors.DockerException as error:
        raise Refused(str(error)) from error
    return None
