"""The list of secrets to mask in an attempt's log. It is stored twice, and each copy has a checksum."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

from task_agent.model.secrets import MIN_SECRET_LENGTH
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import open_log, write_atomically
from task_agent.node.disk.locks import locked
from task_agent.node.logs.daemon_log import mask_in_daemon_log


def add_secrets(folder: AttemptFolder, secrets: Iterable[str]) -> None:
    """Mask these in the attempt's log from now on. Call it before anything can print them."""
    given = {secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH}
    mask_in_daemon_log(given)
    if given <= read_secrets(folder):
        return
    with locked(folder.secrets.with_name(".secrets.lock")):
        stored = stored_secrets(folder)
        if stored is None:
            return  # a new list would look complete, and the log would show the secrets of the lost one
        data = _encode(stored | given)
        # Synced, so that no power cut leaves a log without its list. The spare is only for later damage.
        write_atomically(folder.secrets, data, durable=False)
        _spare_path(folder).unlink(missing_ok=True)
        with open(open_log(_spare_path(folder)), "ab") as spare:
            spare.write(data)


def read_secrets(folder: AttemptFolder) -> set[str]:
    """Return the attempt's secrets, or an empty set if the list is lost."""
    return stored_secrets(folder) or set()


def stored_secrets(folder: AttemptFolder) -> set[str] | None:
    """Return the attempt's secrets, or None if it had some and no intact copy of the list is left."""
    copies = []
    for path in (folder.secrets, _spare_path(folder)):
        try:
            copies.append(path.read_bytes())
        except FileNotFoundError:
            continue
        except OSError:
            copies.append(b"")
        secrets = _decode(copies[-1])
        if secrets is not None:
            mask_in_daemon_log(secrets)
            return secrets
    return None if copies else set()


def _spare_path(folder: AttemptFolder) -> Path:
    return folder.secrets.with_name(".secrets.spare")


def _encode(secrets: set[str]) -> bytes:
    lines = "".join(f"\n{json.dumps(secret)}" for secret in sorted(secrets)).encode()
    return b"%d%s" % (zlib.crc32(lines), lines)


def _decode(data: bytes) -> set[str] | None:
    """Return the secrets, or None if the checksum on the first line is wrong. Stored format 1 left it empty."""
    checksum, *lines = data.split(b"\n")
    if not lines or checksum not in (b"", b"%d" % zlib.crc32(data[len(checksum) :])):
        return None
    try:
        return {json.loads(line) for line in lines}
    except ValueError:
        return None
