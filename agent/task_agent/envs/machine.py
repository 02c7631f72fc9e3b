"""This machine's driver, pip settings and certificates, and what of them goes into a container or onto a cluster."""

import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.portable.install.indexes import default_index, pip_settings
from task_agent.envs.portable.protocol import InstallError
from task_agent.model.errors import PrepareFailed
from task_agent.node.cache.uv import uv_path
from task_agent.node.clock import boot_id

_DRIVER = Path("/proc/driver/nvidia/version")
_ASK_DRIVER = "from task_agent.envs.portable.install.pytorch import driver_cuda; print(driver_cuda(), end='')"


def driver_cuda(setup: Setup) -> str:
    """Asked in another process, since a worker could never unload the driver's library, nor notice a new one."""
    driver = _DRIVER.read_text() if _DRIVER.exists() else ""

    def ask() -> str:
        return subprocess.run([sys.executable, "-Pc", _ASK_DRIVER], stdout=subprocess.PIPE, text=True).stdout

    key = cache_key(boot_id(), driver)
    return memoize(setup, key, str, ask, lambda version: bool(version) or not driver)


def own_settings(variables: Mapping[str, str], prefix: str = "") -> dict[str, str]:
    with _translated():
        return pip_settings(variables, prefix)


def index_settings(variables: Mapping[str, str], folders: bool) -> dict[str, str]:
    """With `folders`, also the folders of wheels, which the caller then mounts."""
    settings = own_settings(variables)
    taken = {key: settings.get(key, "") for key in ("trusted-host", "proxy", "timeout", "default-timeout", "retries")}
    for key in ("index-url", "extra-index-url", "find-links"):
        starts = ("http", "/", "file://") if folders and key != "extra-index-url" else ("http",)
        taken[key] = " ".join(place for place in settings.get(key, "").split() if place.startswith(starts))
    if folders or taken["find-links"]:
        taken["no-index"] = settings.get("no-index", "")
    return {key: value for key, value in taken.items() if value}


def copy_certificates(variables: Mapping[str, str], bundle: Path) -> None:
    """A stock image has none, and none knows the site's own authority."""
    places = [
        own_settings(variables).get("cert"),
        variables.get("SSL_CERT_FILE"),
        ssl.get_default_verify_paths().cafile,
    ]
    if source := next((place for place in places if place and Path(place).is_file()), None):
        (bundle / "certificates").mkdir(exist_ok=True)
        shutil.copyfile(source, bundle / "certificates/machine.pem")


def public_index(setup: Setup) -> str:
    """The index that pip and uv use when none is named."""
    with _translated():
        return memoize(setup, cache_key("default index"), str, lambda: default_index(uv_path()))


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except InstallError as failure:
        raise PrepareFailed(failure.message, failure.hint) from failure
