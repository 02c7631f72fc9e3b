"""The slow work for attempts, done in the background by a few threads that all of them share."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from task_agent import envs
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import open_log
from task_agent.model.logs import Part
from task_agent_backends.kubernetes import transfer
from task_agent_backends.kubernetes.api import Api
from task_agent_backends.kubernetes.log_pump import LogPump, Stream, fail
from task_agent_backends.kubernetes.manifests import BUNDLE, CACHE, SIDECAR
from task_agent_backends.kubernetes.record import Record
from task_agent_backends.kubernetes.remote import Call

_THREADS = 4


class Errands:
    def __init__(self, api: Api, wake: Callable[[], None]) -> None:
        self._api, self._wake = api, wake
        # Apart, so that no signal waits behind a large checkpoint.
        self._transfers, self._calls = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        self._pump = LogPump()

    def deliver(self, record: Record, folder: AttemptFolder, image_id: str) -> Future[None]:
        def work() -> None:
            folders = {path: str(path) for path in _carried(record, folder)} | {folder.scratch / "bundle": BUNDLE}
            kept_uv = f"{CACHE}/uv-{os.path.getsize(envs.uv_path())}" if record.with_uv else ""  # one for each release
            with closing(self._call(record, "deliver", image_id, folder.code, kept_uv)) as call:
                transfer.deliver(call, folders, record.with_uv, folder.scratch)

        return self._waking(self._transfers.submit(work))

    def follow(self, record: Record, folder: AttemptFolder, part: Part) -> Future[bytes]:
        log, start = folder.log(part), record.setup_log_start if part is Part.SETUP else 0
        os.close(open_log(log))
        stream = Stream(log, start, log.stat().st_size)

        def connect() -> None:
            try:
                self._pump.add(stream, self._call(record, "follow", part.name.lower(), stream.position - start))
            except Exception as error:
                fail(stream, error)

        self._calls.submit(connect)
        return self._waking(stream.result)

    def collect(self, record: Record, folder: AttemptFolder) -> Future[list[str]]:
        def work() -> list[str]:
            folders = _carried(record, folder)
            places = (path.relative_to("/") for path in (folder.path, folder.output, *folders))
            with closing(self._call(record, "collect", *places)) as call:
                return transfer.collect(call, folders, folder)

        return self._waking(self._transfers.submit(work))

    def signal(self, record: Record, name: str) -> Future[None]:
        def work() -> None:
            with closing(self._call(record, "signal", name)) as call:
                call.finish("cannot signal the task")

        return self._waking(self._calls.submit(work))

    def _call(self, record: Record, function: str, *arguments: object) -> Call:
        # What is unpacked counts against a container's memory, and a signal must arrive also if the sidecar has died.
        container = record.container if function in ("deliver", "signal") else SIDECAR
        return Call(self._api, record.namespace, record.pod, container, function, *arguments)

    def _waking(self, future: Future[Any]) -> Future[Any]:
        future.add_done_callback(lambda _: self._wake())
        return future


def _carried(record: Record, folder: AttemptFolder) -> list[Path]:
    folders = (folder.code, folder.output) if record.carries_output else (folder.code,)
    return [path for path in folders if path.is_dir()]
