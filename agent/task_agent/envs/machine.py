"""What of this machine's pip settings and certificates goes along into a container or onto a cluster."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from task_agent.envs.portable.indexes import pip_settings
from task_agent.envs.portable.orders import Failure
from task_agent.model.errors import PrepareFailed


def own_settings(variables: Mapping[str, str], prefix: str = "") -> dict[str, str]:
    try:
        return pip_settings(variables, prefix)
    except Failure as failure:
        raise PrepareFailed(failure.message, failure.hint) from failure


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
    import ssl

    places = [
        own_settings(variables).get("cert"),
        variables.get("SSL_CERT_FILE"),
        ssl.get_default_verify_paths().cafile,
    ]
    if source := next((place for place in places if place and Path(place).is_file()), None):
        (bundle / "certificates").mkdir(exist_ok=True)
        shutil.copyfile(source, bundle / "certificates/machine.pem")
