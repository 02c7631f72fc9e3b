"""Masking secrets in a log's bytes. Lengths are kept, so that an offset means the same to every reader."""

import os
import re
from functools import lru_cache

from task_agent.model.secrets import printed_forms


class Masker:
    """Replaces each printed form of a set of secrets with as many asterisks."""

    def __init__(self, secrets: frozenset[str]) -> None:
        # Escaping leaves letters and digits alone. One search for a run of them stands in for all forms that hold it.
        self._forms_by_run: dict[bytes, set[bytes]] = {}
        for secret in secrets:
            runs = sorted(re.findall(rb"[A-Za-z0-9]{4,}", os.fsencode(secret)), key=len, reverse=True)
            for form in map(os.fsencode, printed_forms(secret)):
                run = next((run for run in runs if run in form), form)
                self._forms_by_run.setdefault(run, set()).add(form)
        self._forms = [form for forms in self._forms_by_run.values() for form in forms]
        self.max_secret_bytes = max(map(len, self._forms), default=0)

    def mask(self, data: bytes) -> bytearray:
        masked = bytearray(data)
        for run, forms in self._forms_by_run.items():
            for form in forms if run in data else ():
                at = data.find(form)
                while at >= 0:
                    masked[at : at + len(form)] = b"*" * len(form)
                    at = data.find(form, at + 1)
        return masked

    def partial_at_end(self, data: bytes) -> int:
        """Return how many of the last bytes could be the beginning of a secret."""
        return max((_overlap(data, form) for form in self._forms), default=0)

    def partial_at_start(self, data: bytes) -> int:
        """Return how many of the first bytes could be the end of a secret."""
        backwards = data[: self.max_secret_bytes][::-1]
        return max((_overlap(backwards, form[::-1]) for form in self._forms), default=0)


@lru_cache(maxsize=64)
def masker_for(secrets: frozenset[str]) -> Masker:
    return Masker(secrets)


def _overlap(left: bytes, right: bytes) -> int:
    """Return the length of the longest suffix of `left` that is a proper prefix of `right`."""
    at = left.find(right[:1], max(0, len(left) - len(right) + 1))
    while at >= 0 and not right.startswith(left[at:]):
        at = left.find(right[:1], at + 1)
    return len(left) - at if at >= 0 else 0
