"""The agent's side of pod.sh. The calls run in the background, on a few threads that all attempts share."""

import asyncio
import os
import subprocess
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple, cast

from task_agent import envs
from task_agent.backend import AttemptFolder, BackendUnavailable, Part, PrepareFailed, unpack_outputs
from task_agent_backends.kubernetes.api import ApiClient, ExecSession
from task_agent_backends.kubernetes.manifests import BUNDLE, CACHE, POD_SCRIPT, SIDECAR, UV
from task_agent_backends.kubernetes.record import PodRecord

_PIECE_BYTES = 1 << 16
_FRAMES_A_TURN = 64


class Pod(NamedTuple):
    """Calls of pod.sh's functions in one pod. Each is safe to repeat."""

    api: ApiClient
    record: PodRecord
    folder: AttemptFolder

    def deliver(self, image_id: str) -> Future[None]:
        """Copy the code into the pod, which starts the task."""
        return self.api.transfers.submit(self._deliver, image_id)

    def follow(self, part: Part) -> Future[bytes]:
        """Copy a log until it is complete. The future has that stage's result; cancel it to disconnect."""
        log, start = self.folder.log(part), self.record.setup_log_start if part is Part.SETUP else 0
        log.touch(0o600)
        position = log.stat().st_size
        connecting = self.api.short_calls.submit(self._exec, "follow", part.name.lower(), position - start)
        return asyncio.run_coroutine_threadsafe(_copy_log(connecting, log, start, position), _log_loop())

    def collect(self) -> Future[list[str]]:
        """Copy the task's files back. The future has a message for each problem."""
        return self.api.transfers.submit(self._collect)

    def call(self, function: str, *arguments: str) -> Future[str | None]:
        """Run a short function of pod.sh. If that fails, the future has its error output."""

        def run() -> str | None:
            with closing(self._exec(function, *arguments)) as call:
                return call.error_output()

        return self.api.short_calls.submit(run)

    def _exec(self, function: str, *arguments: object) -> ExecSession:
        # What is unpacked counts against a container's memory, and a signal must arrive also if the sidecar has died.
        container = self.record.container if function in ("deliver", "signal") else SIDECAR
        assert self.record.pod
        return self.api.exec(self.record.namespace, self.record.pod, container, "sh", POD_SCRIPT, function, *arguments)

    def _copied_folders(self) -> list[Path]:
        folders = (self.folder.code, self.folder.output) if self.record.carries_output else (self.folder.code,)
        return [path for path in folders if path.is_dir()]

    def _deliver(self, image_id: str) -> None:
        kept_uv = f"{CACHE}/uv-{os.path.getsize(envs.uv_path())}" if self.record.with_uv else ""  # one for each release
        with closing(self._exec("deliver", image_id, self.folder.code, kept_uv)) as call:
            answer = call.read_line()
            if b"code" in answer:
                with TemporaryFile(dir=self.folder.scratch) as archive:
                    self._pack(archive, with_uv=self.record.with_uv and b"uv" in answer)
                    with suppress(BackendUnavailable):  # if it hung up because it failed, its error is still to come
                        call.send(b"%d\n" % archive.seek(0, os.SEEK_END))
                        archive.seek(0)
                        while data := archive.read(_PIECE_BYTES):
                            call.send(data)
                answer = call.read_line()
                if answer == b"unpacked\n":
                    call.send(b"go\n")
                    answer = call.read_line()
            failure = None if answer == b"delivered\n" else call.error_output()
            if failure:
                raise PrepareFailed(f"cannot unpack the code in the pod, whose image needs tar: {failure}")

    def _pack(self, archive: IO[bytes], with_uv: bool) -> None:
        """Pack the code and the bundle with tar. `tarfile` would take seconds, and hold up every other attempt."""
        # Not the folders themselves, which may be mount points that only root can change.
        names = (f"{folder}/{name}".lstrip("/") for folder in self._copied_folders() for name in os.listdir(folder))
        uv = Path(envs.uv_path()).resolve()
        command = ["tar", "--create", "--file=-", "--format=gnu", "--numeric-owner", "--no-unquote", "--null"]
        command += [f"--transform=s,^\\./bundle,{BUNDLE[1:]},S", f"--transform=s,^\\./{uv.name}$,{UV[1:]},S"]
        command += ["--directory=/", "--files-from=-", f"--directory={self.folder.scratch}", "./bundle"]
        command += [f"--directory={uv.parent}", f"./{uv.name}"] if with_uv else []
        listing = os.fsencode("".join(f"{name}\0" for name in names))
        done = subprocess.run(command, input=listing, stdout=archive, stderr=subprocess.PIPE)
        if done.returncode not in (0, 1):  # 1: another checkout has linked to one of git's objects meanwhile
            raise BackendUnavailable(f"cannot pack the code: {done.stderr.decode(errors='replace').strip()[-1000:]}")

    def _collect(self) -> list[str]:
        places = (
            path.relative_to("/") for path in (self.folder.workspace, self.folder.output, *self._copied_folders())
        )
        with closing(self._exec("collect", *places)) as call:
            problems = unpack_outputs(cast(IO[bytes], call), self.folder)
            failure = call.error_output()
            return [*problems, f"not all files were brought back: {failure}"] if failure else problems


@cache
def _log_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop on whose one thread the logs of all pods are copied."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _copy_log(connecting: Future[ExecSession], log: Path, start: int, position: int) -> bytes:
    """Copy a pod's log and return its stage's result. In `log` it begins at `start`, and ends at `position`."""
    with closing(await asyncio.wrap_future(connecting)) as call:
        call.socket.settimeout(0)
        loop, descriptor, readable = asyncio.get_running_loop(), call.socket.fileno(), asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        readable.set()  # until a read comes up empty: TLS may hold more than the socket shows
        try:
            while call.code is None:
                await asyncio.sleep(0)  # the other logs' turn
                await readable.wait()
                pieces: list[bytes] = []
                try:
                    while call.code is None and len(pieces) < _FRAMES_A_TURN:
                        pieces.append(call.receive())
                except BlockingIOError:
                    readable.clear()
                finally:
                    # Not appended: should two readers overlap, they write the same bytes to the same place.
                    with open(log, "r+b") as file:
                        file.seek(position)
                        position += file.write(b"".join(pieces))
        finally:
            loop.remove_reader(descriptor)
    with open(log, "rb") as whole:  # the record is about to call it complete, and nobody will ask the pod again
        await asyncio.to_thread(os.fsync, whole.fileno())
    size, _, result = call.stderr.partition(b"\n")
    if call.code or not size.strip().isdigit() or position - start < int(size):
        raise BackendUnavailable("the pod's log broke off")
    return result
