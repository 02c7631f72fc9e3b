"""Finding clearml.conf, overriding it with environment variables, and reading typed values from the result."""

import re
import shlex
from collections.abc import Mapping
from datetime import timedelta
from functools import reduce
from pathlib import Path
from typing import Any

from task_agent.config.hocon import parse_hocon, read_hocon
from task_agent.config.tree import Tree, get, merge, put
from task_agent.model.errors import InvalidConfig

HOME_FILES = ("~/trains.conf", "~/clearml.conf")
KEY_PREFIX = "CLEARML_AGENT__"
# Where one key has several variables, the last that is set wins.
VARIABLES = {
    "CLEARML_API_HOST": "api.api_server",
    "CLEARML_WEB_HOST": "api.web_server",
    "CLEARML_FILES_HOST": "api.files_server",
    "CLEARML_API_ACCESS_KEY": "api.credentials.access_key",
    "CLEARML_API_SECRET_KEY": "api.credentials.secret_key",
    "CLEARML_AUTH_TOKEN": "api.auth_token",
    "CLEARML_API_HOST_VERIFY_CERT": "api.verify_certificate",
    "CLEARML_API_DEFAULT_REQ_METHOD": "api.http.default_method",
    "CLEARML_WORKER_ID": "agent.worker_id",
    "CLEARML_WORKER_NAME": "agent.worker_name",
    "CLEARML_DOCKER_IMAGE": "agent.default_docker.image",
    "CLEARML_AGENT_EXTRA_DOCKER_ARGS": "agent.extra_docker_arguments",
    "CLEARML_AGENT_DOCKER_ARGS_FILTERS": "agent.docker_args_filters",
    "CLEARML_AGENT_GIT_USER": "agent.git_user",
    "CLEARML_AGENT_GIT_PASS": "agent.git_pass",
    "CLEARML_AGENT_GIT_HOST": "agent.git_host",
    "CLEARML_AGENT_GIT_USE_AZURE_PAT": "agent.git_use_azure_pat",
    "CLEARML_AGENT_GIT_USE_MS_ENTRA_TOKEN": "agent.git_use_ms_entra_token",
    "CLEARML_AGENT_SSH_URL_REPLACEMENT_SCHEME": "agent.translate_ssl_replacement_scheme",
    "CUDA_VERSION": "agent.cuda_version",
    "CLEARML_CUDA_VERSION": "agent.cuda_version",
    "CUDNN_VERSION": "agent.cudnn_version",
    "CLEARML_CUDNN_VERSION": "agent.cudnn_version",
    "CLEARML_AGENT_CUSTOM_BUILD_SCRIPT": "agent.custom_build_script",
    "CLEARML_AGENT_ENABLE_FILES_CONFIG_SECTION": "agent.apply_files",
    "CLEARML_AGENT_PACKAGE_PYTORCH_RESOLVE": "agent.package_manager.pytorch_resolve",
    "CLEARML_EXTRA_PIP_INSTALL_FLAGS": "agent.package_manager.extra_pip_install_flags",
    "CLEARML_USE_CONDA_BASE_ENV": "agent.package_manager.use_conda_base_env",
    "AWS_ACCESS_KEY_ID": "sdk.aws.s3.key",
    "AWS_SECRET_ACCESS_KEY": "sdk.aws.s3.secret",
    "AWS_DEFAULT_REGION": "sdk.aws.s3.region",
    "GOOGLE_APPLICATION_CREDENTIALS": "sdk.google.storage.credentials_json",
}
SWITCHES = dict.fromkeys(("true", "yes", "on", "1", "y", "t"), True)
SWITCHES |= dict.fromkeys(("false", "no", "off", "0", "n", "f"), False)


class Conf:
    """clearml.conf merged with the environment.

    Each getter takes a dotted key, or the upper-case name of a variable (which also matches its TRAINS_ spelling), and
    raises InvalidConfig if the value has the wrong type.
    """

    def __init__(self, tree: Tree, environment: Mapping[str, str], files: tuple[Path, ...] = ()) -> None:
        self.tree = tree
        self.environment = dict(environment)
        self.files = files
        self.origin = " and ".join(map(str, files)) or "the CLEARML_* variables"

    def value(self, key: str, default: Any = None) -> Any:
        if not key.isupper():
            return get(self.tree, key, default)
        spellings = (key, key.replace("CLEARML_", "TRAINS_", 1))
        return next(filter(None, (self.environment.get(name, "").strip() for name in spellings)), default)

    def text(self, key: str, default: str = "") -> str:
        value = self.value(key, default)
        if not isinstance(value, str | int | float):
            raise self.invalid(key, "expected text", "put the value in double quotes")
        return str(value)

    def switch(self, key: str, default: bool = False) -> bool:
        value = str(self.value(key, default)).lower()
        if value not in SWITCHES:
            raise self.invalid(key, "expected true or false", "write true or false")
        return SWITCHES[value]

    def items(self, key: str) -> list[str]:
        """Return a list of text. A single item may be written without brackets."""
        value = self.value(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) for item in items):
            raise self.invalid(key, "expected a list of text", 'write ["…", "…"]')
        return [str(item) for item in items if item != ""]

    def words(self, key: str) -> list[str]:
        """Return the arguments of a command, splitting a lone string or an item like "--env A=1" as a shell would."""
        try:
            value = self.value(key)
            if isinstance(value, str):
                return shlex.split(value)
            words = []
            for item in self.items(key):
                words += shlex.split(item) if is_flag_with_value(item) else [item]
            return words
        except ValueError as error:
            raise self.invalid(key, str(error).lower(), "close each quote") from error

    def section(self, key: str) -> Tree:
        value = self.value(key) or {}
        if not isinstance(value, dict):
            raise self.invalid(key, "expected a section", f"write {key} {{ name: value }}")
        return value

    def path(self, key: str) -> str:
        return self.absolute(self.text(key))

    def absolute(self, path: str) -> str:
        """Expand the path and make it absolute now, since the daemon may have another folder, home and variables."""
        return path and str(Path(self.expand(path)).absolute())

    def expand(self, text: str) -> str:
        """Replace `~`, `$NAME` and `${NAME}`. An unknown name stays as it is."""
        text = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda name: self.environment.get(name[1] or name[2], name[0]), text)
        return re.sub(r"^~(?=/|$)", lambda _: self.environment.get("HOME") or str(Path.home()), text)

    def exported(self) -> dict[str, str]:
        """Return the variables of the `environment` section, or none if that is switched off."""
        if not self.switch("CLEARML_AGENT_ENABLE_ENV_CONFIG_SECTION", self.switch("agent.apply_environment", True)):
            return {}
        exported = self.section("environment")
        for name, value in exported.items():
            if isinstance(value, timedelta | dict):
                raise self.invalid(f"environment.{name}", "expected text", "put name and value in double quotes")
        return {name: "" if value is None else str(value) for name, value in exported.items()}

    def invalid(self, key: str, problem: str, hint: str) -> InvalidConfig:
        """Return the error for a bad value, naming the variable or the file that it came from."""
        variable = next((name for name in VARIABLES if VARIABLES[name] == key and self.value(name)), None)
        where = variable or (key if key.isupper() else f"{self.origin}: {key}")
        return InvalidConfig(f"{where}: {problem}", hint)


def is_flag_with_value(argument: str) -> bool:
    """Return whether the argument is a flag and its value in one string, like "--env A=1"."""
    return bool(re.match(r"\s*-[\w-]+\s", argument))


def config_files(file: str | None, environment: Mapping[str, str]) -> list[Path]:
    """Return the file that `file` or CLEARML_CONFIG_FILE names, even if missing; else those in the home folder."""
    outer = Conf({}, environment)
    if named := file or outer.text("CLEARML_CONFIG_FILE"):
        return [Path(outer.absolute(named))]
    candidates = (Path(outer.expand(name)) for name in HOME_FILES)
    return [path for path in candidates if path.exists()]


def read_conf(file: str | None, environment: Mapping[str, str], file_wins: bool = False) -> Conf:
    """Read the files, and override them with the CLEARML_AGENT__* variables and then with those in VARIABLES.

    With `file_wins`, variables only fill in what the file lacks. That is for a queue that names its own file.
    """
    files = config_files(file, environment)
    written: Tree = reduce(merge, map(read_hocon, files), {})
    if old_name := get(written, "api.host"):
        written["api"].setdefault("api_server", old_name)
        del written["api"]["host"]

    by_key = _keys_in_variables(environment)
    conf = Conf(merge(written, by_key), environment, tuple(files))
    conf.environment.update(conf.exported())
    variables = merge(by_key, _named_variables(conf))
    conf.tree = merge(written, variables)
    if file_wins:
        conf.tree = merge(conf.tree, _filled_in(written))
    if account := conf.text("AZURE_STORAGE_ACCOUNT"):
        login = {"account_name": account, "account_key": conf.text("AZURE_STORAGE_KEY")}
        put(conf.tree, "sdk.azure.storage.containers", [*conf.value("sdk.azure.storage.containers", []), login])
    return conf


def _filled_in(tree: Tree) -> Tree:
    """Return the tree without its blank values, of which clearml-agent's template has many."""
    given = {name: value for name, value in tree.items() if value not in (None, "")}
    return {name: _filled_in(value) if isinstance(value, dict) else value for name, value in given.items()}


def _keys_in_variables(environment: Mapping[str, str]) -> Tree:
    """Return the keys that variables of the form CLEARML_AGENT__A__B set."""
    tree: Tree = {}
    for name in sorted(name for name in environment if name.startswith(KEY_PREFIX)):
        key = name.removeprefix(KEY_PREFIX).replace("__", ".").lower()
        value = environment[name].strip()
        # Anything else stays as typed: HOCON would cut a password at its "#", and read 3.10 as 3.1.
        is_hocon = re.fullmatch(r'[\["{].*|-?[1-9]\d*|0|true|false|null', value, re.IGNORECASE | re.DOTALL)
        put(tree, key, parse_hocon(f"value: {value}", name).get("value") if is_hocon else value)
    return tree


def _named_variables(conf: Conf) -> Tree:
    tree: Tree = {}
    for name, key in VARIABLES.items():
        if value := conf.text(name):
            put(tree, key, value)
    return tree
