"""A cache on a volume that pods share: bases, the installer's downloads, and downloaded interpreters.

No agent can see the volume, so nothing knows which tasks are running. An entry counts as in use until it has not been
handed out for 30 days, and is then deleted.
"""

import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, ContextManager, Iterable

from .. import interpreters
from ..install import pytorch
from ..install.indexes import pip_settings
from ..protocol import Interpreter, NetworkError, PythonRequest, StandaloneRequest, say
from . import compile_bytecode, fingerprints, keys, python_store, seals
from .bases import BaseCache
from .downloads import DownloadCache
from .fingerprints import META, FileStamp
from .locks import locked

_KEEP_UNUSED_S = 30 * 24 * 3600


class CacheVolume:
    """The volume, as a pod of one image sees it."""

    def __init__(self, root: Path, image: "str | None") -> None:
        self._root, self._image = root, image
        folder = root / "downloads" / _key(keys.download_cache_inputs(image, os.environ))
        self.downloads = DownloadCache(folder, say)

    @staticmethod
    def from_environment() -> "CacheVolume | None":
        root = os.environ.get("TASK_AGENT_ENV_CACHE")
        return CacheVolume(Path(root), os.environ.get("TASK_AGENT_IMAGE_ID")) if root else None

    def choose_python(self, request: PythonRequest, on_verified: "Callable[[], None]") -> str:
        """Like `interpreters.choose`, after deleting the volume's damaged interpreters. Seal a new download.

        Exit if the running interpreter is a damaged one. build.sh then starts the program again on one of its own.
        """
        store, running = self._root / "python", Path(sys.executable)
        first_run = os.environ.get("UV_PYTHON_INSTALL_DIR") == str(store)
        if (
            first_run
            and store not in running.parents
            and interpreters.fits(interpreters.VERSION, request.choices[0][1])
        ):
            on_verified()
            return sys.executable

        def downloaded_by_start_script(home: Path) -> bool:
            return "TASK_AGENT_DOWNLOADED" in os.environ and home.resolve() in running.resolve().parents

        with locked(_lock_file(store)):
            python_store.delete_damaged(store, seals.check, downloaded_by_start_script, say)
            if not running.exists():
                sys.exit(1)
            on_verified()
            python = interpreters.choose(request)
            for home in python_store.homes(store):
                python_store.seal_if_new(home)
                if home.resolve() in Path(python).resolve().parents:
                    _compile_and_flush(home, python)
        return python

    def obtain_base(self, request: StandaloneRequest, python: Interpreter, build: "Callable[[Path], None]") -> Path:
        """Return the base for the request on this node, which `build` makes if the volume has none.

        From here on, uv keeps its downloads on the volume.
        """
        os.environ["UV_CACHE_DIR"] = str(self.downloads.root)

        def build_with_downloads(base: Path) -> "Iterable[FileStamp]":
            self._delete_unused()
            self.downloads.install(lambda: build(base))
            fingerprints.flush(self.downloads.root)
            return ()  # its files are copies, so the downloads' stamps say nothing of them

        inputs = keys.base_inputs(self._image, os.environ, pip_settings(os.environ, python.prefix))
        key = _key([request.key, python, inputs, pytorch.flavours(request.options)])
        _mark_used(self.downloads.root)
        base = _VolumeBases(self._root / "envs", say).obtain(key, build_with_downloads, request.max_age_s)
        if base.reused:
            say("reusing the environment that an earlier task built")
        with locked(base.path / META / "finishing"):
            _compile_and_flush(base.path, sys.executable)
        return base.path

    def _delete_unused(self) -> None:
        for meta in [*self._root.glob(f"envs/*/{META}"), *self._root.glob(f"downloads/*/{META}")]:
            with locked(_lock_file(meta.parent), pause=None) as held:
                if held and meta.exists() and not _recently_used(meta.parent):
                    seals.remove(meta.parent)


class _VolumeBases(BaseCache):
    network_error = NetworkError

    def _lock(self, path: Path, shared: bool) -> "ContextManager[object]":
        return locked(_lock_file(path), shared)

    def _verify(self, path: Path) -> bool:
        changed = seals.check(path)
        if changed:
            say(f"{path} was changed, and will be built anew: {', '.join(changed[:5])}")
            self._retire(path)
        return not changed

    def _retire(self, path: Path) -> None:
        seals.retire(path)

    def _pin(self, path: Path) -> None:
        _mark_used(path)

    def _unpin(self, path: Path) -> None:
        pass  # the mark went with the folder

    def _in_use(self, path: Path) -> bool:
        return _recently_used(path)


def _compile_and_flush(root: Path, python: str) -> None:
    """Compile a sealed folder and write it to disk. That happens before the task, as nothing in a pod outlives it."""
    if not (root / seals.COMPILED).exists():
        arguments = [root / "lib", root / META / "compiling", root / seals.COMPILED, "--sealed", root]
        subprocess.run([python, "-IBS", compile_bytecode.__file__, *map(str, arguments)])
        seals.check(root)  # which adds the bytecode to the fingerprint
    fingerprints.flush(root)


def _mark_used(entry: Path) -> None:
    with suppress(FileNotFoundError):  # it is yet to be built, which will mark it
        os.utime(entry / META)


def _recently_used(entry: Path) -> bool:
    try:
        return (entry / META).stat().st_mtime > time.time() - _KEEP_UNUSED_S
    except OSError:
        return False


def _lock_file(entry: Path) -> Path:
    return entry.with_name(entry.name + ".lock")


def _key(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]
