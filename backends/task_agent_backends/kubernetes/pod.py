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
from typing import IO, NamedTuple

from task_agent import envs
from task_agent.backend import BackendUnavailable, PrepareFailed
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import open_log
from task_agent_backends.kubernetes.api import Api, Exec
from task_agent_backends.kubernetes.manifests import BUNDLE, CACHE, POD_SCRIPT, SIDECAR, UV
from task_agent_backends.kubernetes.record import Record
from task_agent_backends.kubernetes.unpacking import unpack

_PIECE_BYTES = 1 << 16
_FRAMES_A_TURN = 64


class Pod(NamedTuple):
    """Each call is safe to repeat."""

    api: Api
    record: Record
    folder: AttemptFolder

    def deliver(self, image_id: str) -> Future[None]:
        """Carries the code in, which sets the task going."""
        return self.api.transfers.submit(self._deliver, image_id)

    def follow(self, part: Part) -> Future[bytes]:
        """Copies that log until it is whole, and gives that stage's result. Cancel it to hang up."""
        log, start = self.folder.log(part), self.record.setup_log_start if part is Part.SETUP else 0
        os.close(open_log(log))
        position = log.stat().st_size
        connecting = self.api.short_calls.submit(self._call, "follow", part.name.lower(), position - start)
        return asyncio.run_coroutine_threadsafe(_copy_log(connecting, log, start, position), _log_loop())

    def collect(self) -> Future[list[str]]:
        """Brings the task's files back, and gives what went wrong."""
        return self.api.transfers.submit(self._collect)

    def tell(self, function: str, *arguments: str) -> Future[str]:
        """Gives the function's last words if it failed."""

        def call() -> str:
            with closing(self._call(function, *arguments)) as call:
                return call.failure()

        return self.api.short_calls.submit(call)

    def _call(self, function: str, *arguments: object) -> Exec:
        # What is unpacked counts against a container's memory, and a signal must arrive also if the sidecar has died.
        container = self.record.container if function in ("deliver", "signal") else SIDECAR
        return self.api.exec(self.record.namespace, self.record.pod, container, "sh", POD_SCRIPT, function, *arguments)

    def _carried(self) -> list[Path]:
        folders = (self.folder.code, self.folder.output) if self.record.carries_output else (self.folder.code,)
        return [path for path in folders if path.is_dir()]

    def _deliver(self, image_id: str) -> None:
        kept_uv = f"{CACHE}/uv-{os.path.getsize(envs.uv_path())}" if self.record.with_uv else ""  # one for each release
        with closing(self._call("deliver", image_id, self.folder.code, kept_uv)) as call:
            if b"code" in (answer := call.read_line()):
                with TemporaryFile(dir=self.folder.scratch) as archive:
                    self._pack(archive, with_uv=self.record.with_uv and b"uv" in answer)
                    with suppress(BackendUnavailable):  # if it hung up because it failed, its words are still to come
                        call.send(b"%d\n" % archive.seek(0, os.SEEK_END))
                        archive.seek(0)
                        while data := archive.read(_PIECE_BYTES):
                            call.send(data)
                if (answer := call.read_line()) == b"unpacked\n":
                    call.send(b"go\n")
                    answer = call.read_line()
            if answer != b"delivered\n" and (failure := call.failure()):
                raise PrepareFailed(f"cannot unpack the code in the pod, whose image needs tar: {failure}")

    def _pack(self, archive: IO[bytes], with_uv: bool) -> None:
        """With tar itself: `tarfile` would take seconds over a large repository, and hold up every other attempt."""
        # Not the folders themselves, which may be mount points that only root can change.
        names = (f"{folder}/{name}".lstrip("/") for folder in self._carried() for name in os.listdir(folder))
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
        places = (path.relative_to("/") for path in (self.folder.workspace, self.folder.output, *self._carried()))
        with closing(self._call("collect", *places)) as call:
            problems = unpack(call, self.folder)
            return [*problems, f"not all files were brought back: {words}"] if (words := call.failure()) else problems


@cache
def _log_loop() -> asyncio.AbstractEventLoop:
    """One thread copies the logs of any number of pods."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _copy_log(connecting: Future[Exec], log: Path, start: int, position: int) -> bytes:
    """The pod's log begins at `start` in `log`, which has it up to `position`."""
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
    with open(log, "rb") as whole:  # the record is about to say that it is, and nobody will ask the pod again
        await asyncio.to_thread(os.fsync, whole.fileno())
    size, _, result = call.stderr.partition(b"\n")
    if call.code or not size.strip().isdigit() or position - start < int(size):
        raise BackendUnavailable("the pod's log broke off")
    return result
