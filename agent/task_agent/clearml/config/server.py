"""Where a ClearML server is, and how to log in to it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from task_agent.config.tree import get
from task_agent.model.errors import InvalidConfig

HINT = "run `task-agent init`, or name a clearml.conf with --config-file or the queue's clearml.config_file"


class Server(NamedTuple):
    api: str  # URLs have no trailing slash
    web: str  # empty if the configuration names none; so is `files`
    files: str
    access_key: str
    secret_key: str
    token: str  # stands in for the key pair
    verify: bool | str  # or the path of a CA bundle
    method: str  # "get", "post" or "put"
    proxies: tuple[tuple[str, str], ...] = ()  # the variables http_proxy, no_proxy and so on, without their ending

    @classmethod
    def of(cls, config: Mapping[str, Any], environment: Mapping[str, str] = os.environ) -> "Server":
        """Read the `api` section of a configuration. `environment` may name proxies and a CA bundle, as for the SDK."""
        verify = get(config, "api.verify_certificate", True)
        bundle = environment.get("REQUESTS_CA_BUNDLE") or environment.get("CURL_CA_BUNDLE")
        names = sorted(name for name in environment if name.lower().endswith("_proxy"))  # so that lower case wins
        proxies = {name.lower().removesuffix("_proxy"): environment[name] for name in names}
        server = cls(
            api=_url(config, "api.api_server"),
            web=_url(config, "api.web_server"),
            files=str(get(config, "api.files_server", "")).rstrip("/"),  # may be a bucket, or a shared folder
            access_key=str(get(config, "api.credentials.access_key", "")),
            secret_key=str(get(config, "api.credentials.secret_key", "")),
            token=str(get(config, "api.auth_token", "")),
            verify=bundle if bundle and verify is True else verify,
            method=str(get(config, "api.http.default_method", "get")).lower(),
            proxies=tuple((scheme, proxy) for scheme, proxy in proxies.items() if proxy),
        )
        if not server.api:
            raise InvalidConfig("no ClearML server is named in api.api_server or CLEARML_API_HOST", HINT)
        if not (server.token or (server.access_key and server.secret_key)):
            raise InvalidConfig(f"api.credentials lacks the access_key and secret_key for {server.api}", HINT)
        if server.method not in ("get", "post", "put"):
            raise InvalidConfig(f"api.http.default_method is {server.method!r}", "choose get, post or put")
        return server

    def __repr__(self) -> str:
        return f"Server({self.api!r})"


def _url(config: Mapping[str, Any], key: str) -> str:
    url = str(get(config, key, "")).strip().rstrip("/")
    try:
        valid = not url or (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname)
    except ValueError:
        valid = False
    if not valid:
        raise InvalidConfig(f"{key} is {url!r}, which is not a URL", "begin it with http:// or https://")
    return url
