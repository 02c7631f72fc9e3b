"""Finding server addresses that a container cannot reach."""

import re
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

_LOOPBACK = re.compile(r"(.*\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1")


def first_loopback_url(urls: Sequence[str]) -> str | None:
    """Return the first URL that points to this machine's loopback interface, if any does."""
    for url in urls:
        try:
            host = urlsplit(url).hostname or ""
            if _LOOPBACK.fullmatch(socket.gethostbyname(host) if host == socket.gethostname().lower() else host):
                return url
        except (ValueError, OSError):
            continue
    return None
