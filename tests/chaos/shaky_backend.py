"""A backend plugin that is the venv backend, except that its methods raise or hang when the storm says so.

The storm's orders are a JSON file: `rate` is the share of all calls that go wrong, and `always` maps a method to the
ids of the tasks for which it raises every time. Each error is noted, so that the checker knows whose setup it was.
"""

import json
import random
import time
import urllib.error
from contextlib import contextmanager
from pathlib import Path

from task_agent.backend import BackendUnavailable
from task_agent_backends.venv import VenvBackend, VenvOptions

ERRORS = [
    lambda: urllib.error.HTTPError("http://scheduler.invalid", 500, "on purpose", None, None),
    lambda: BackendUnavailable("on purpose"),
    lambda: KeyError("on purpose"),
    lambda: TimeoutError("on purpose"),
]
LONGEST_HANG_S = 3


class ShakySettings(VenvOptions, frozen=True):
    notebook: str = ""


class ShakyBackend(VenvBackend):
    Options = ShakySettings

    @contextmanager
    def _shaking(self, method, *attempts):
        """A fault comes before the real call or after it, when its work is done but its answer is lost."""
        notebook = Path(self.options.notebook)
        orders = json.loads((notebook / "backend-orders").read_text())
        tasks = [attempt.partition(".")[0] for attempt in attempts]

        def fail(error):
            with open(notebook / "backend-errors", "a") as errors:
                errors.write(" ".join([method, *attempts]) + "\n")
            raise error()

        def shake():
            if random.random() < orders["rate"] / 2:
                if random.random() < 0.7:
                    fail(random.choice(ERRORS))
                time.sleep(random.uniform(0, LONGEST_HANG_S))

        if set(tasks) & set(orders["always"].get(method, ())):
            fail(ERRORS[0])
        shake()
        yield
        shake()

    def probe(self, thorough=False):
        with self._shaking("probe"):
            return super().probe(thorough)

    def prepare(self, job):
        with self._shaking("prepare", job.attempt):
            return super().prepare(job)

    def start(self, job, prepared):
        with self._shaking("start", job.attempt):
            return super().start(job, prepared)

    def find(self, attempt):
        with self._shaking("find", attempt):
            return super().find(attempt)

    def inspect(self, handles):
        with self._shaking("inspect", *(handle.attempt for handle in handles)):
            return super().inspect(handles)

    def stop(self, handle, grace_s):
        with self._shaking("stop", handle.attempt):
            return super().stop(handle, grace_s)

    def destroy(self, attempt):
        with self._shaking("destroy", attempt):
            return super().destroy(attempt)

    def sweep(self, live):
        with self._shaking("sweep"):
            return super().sweep(live)
