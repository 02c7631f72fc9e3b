"""A file for each attempt that a worker holds, from which the attempt is recovered if the database is lost."""

import logging

from msgspec import MsgspecError, json

from task_agent.model.attempt import Attempt
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)


def register(paths: Paths, attempt: Attempt) -> None:
    paths.live.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Not synced, which would delay the launch: the copy matters most while the machine stays up.
    new = paths.live / f".{attempt.id}"
    new.write_bytes(json.encode(attempt))
    new.replace(paths.live / attempt.id)


def unregister(paths: Paths, attempt_id: str) -> None:
    (paths.live / attempt_id).unlink(missing_ok=True)


def is_live(paths: Paths, attempt_id: str) -> bool:
    """Return whether the attempt has been assigned, to any worker, and has not ended."""
    return (paths.live / attempt_id).exists() or AttemptFolder.of(paths, attempt_id).private.exists()


def registered(paths: Paths) -> list[Attempt]:
    """Return the attempts that workers have taken and not yet ended. Their `progress` is out of date."""
    attempts = []
    for path in sorted(paths.live.glob("[!.]*")):
        try:
            attempts.append(json.decode(path.read_bytes(), type=Attempt))
        except FileNotFoundError:  # it has just ended
            continue
        except (MsgspecError, OSError, UnicodeDecodeError) as error:
            log.warning("task %s: %s cannot be read: %s", path.stem, path, error)
    return attempts
