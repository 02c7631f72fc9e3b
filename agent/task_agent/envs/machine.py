"""Read this machine's GPU driver version, pip settings and certificates, also for a build in a container or a pod."""

import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.portable.install import indexes
from task_agent.envs.portable.protocol import InstallError
from task_agent.model.errors import PrepareFailed
from task_agent.node.cache.uv import uv_path
from task_agent.node.clock import boot_id

_DRIVER = Path("/proc/driver/nvidia/version")
_ASK_DRIVER = "from task_agent.envs.portable.install.pytorch import driver_cuda; print(driver_cuda() or '', end='')"


def cuda_version(job: Job) -> str | None:
    """Return the newest CUDA version that builds for this machine may need, as "12.4".

    Returns:
        The queue's `packages.cuda_version`, or else the driver's. None if there is neither.
    """
    if job.queue.packages.cuda_version:
        return job.queue.packages.cuda_version
    driver = _DRIVER.read_text() if _DRIVER.exists() else None

    def ask() -> str:
        # In another process, since a worker could never unload the driver's library, nor notice a new one.
        return subprocess.run([sys.executable, "-Pc", _ASK_DRIVER], stdout=subprocess.PIPE, text=True).stdout

    key = cache_key(boot_id(), driver)
    return memoize(job.setup, key, str, ask, is_valid=lambda version: bool(version) or not driver) or None


def pip_settings(variables: Mapping[str, str], prefix: str = "") -> dict[str, str]:
    """Return pip's settings on this machine, for an interpreter at `prefix`."""
    with _as_prepare_failed():
        return indexes.pip_settings(variables, prefix)


def index_settings(variables: Mapping[str, str], folders: bool) -> dict[str, str]:
    """Return the pip settings that are of use in a container or on a cluster.

    With `folders`, they include local folders of wheels, which the caller must then mount.
    """
    settings = pip_settings(variables)
    chosen = {key: settings.get(key, "") for key in ("trusted-host", "proxy", "timeout", "default-timeout", "retries")}
    for key in ("index-url", "extra-index-url", "find-links"):
        starts = ("http", "/", "file://") if folders and key != "extra-index-url" else ("http",)
        chosen[key] = " ".join(place for place in settings.get(key, "").split() if place.startswith(starts))
    if folders or chosen["find-links"]:
        chosen["no-index"] = settings.get("no-index", "")
    return {key: value for key, value in chosen.items() if value}


def copy_certificates(variables: Mapping[str, str], bundle: Path) -> None:
    """Copy this machine's CA certificates into the bundle. No stock image knows the site's own authority."""
    places = [
        pip_settings(variables).get("cert"),
        variables.get("SSL_CERT_FILE"),
        ssl.get_default_verify_paths().cafile,
    ]
    source = next((place for place in places if place and Path(place).is_file()), None)
    if source:
        (bundle / "certificates").mkdir(exist_ok=True)
        shutil.copyfile(source, bundle / "certificates/machine.pem")


def public_index(setup: Setup) -> str:
    """Return the index that pip and uv use when none is named."""
    with _as_prepare_failed():
        return memoize(setup, cache_key("default index"), str, lambda: indexes.default_index(uv_path()))


@contextmanager
def _as_prepare_failed() -> Iterator[None]:
    try:
        yield
    except InstallError as error:
        raise PrepareFailed(error.message, error.hint or "") from error
