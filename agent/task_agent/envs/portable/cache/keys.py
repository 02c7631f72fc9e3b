"""The variables and settings that change what an installer produces, and so belong in a cache key."""

import os
import re
from pathlib import Path
from typing import Mapping

_BUILD_VARIABLES = re.compile(
    r"CC|CXX|(C|CPP|CXX|LD)FLAGS|CMAKE_ARGS|CUDA_HOME|TORCH_CUDA_ARCH_LIST|FORCE_CUDA"
    r"|(HOROVOD|FLASH_ATTENTION|APEX|DS_BUILD)_.*"
)
_INSTALLER_VARIABLES = re.compile(r"(PIP|UV)_(?!CACHE_DIR|.*TIMEOUT|DISABLE_PIP|NO_CACHE|PYTHON).*")


def download_cache_inputs(system: "str | None", variables: "Mapping[str, str]") -> object:
    """Return what selects an installer's cache. `system` identifies the image, if there is one.

    The cache holds wheels built from source, which fit only the system and the variables that they were built with.
    """
    return [system, {name: value for name, value in variables.items() if _BUILD_VARIABLES.fullmatch(name)}]


def base_inputs(system: "str | None", variables: "Mapping[str, str]", pip_settings: "dict[str, str]") -> object:
    """Return what decides a base's contents, apart from its interpreter, plans and options."""
    installer_variables = {name: value for name, value in variables.items() if _INSTALLER_VARIABLES.fullmatch(name)}
    files = pip_settings.get("constraint", "").split() + variables.get("UV_CONSTRAINT", "").split()
    constraints = [
        Path(file).read_text("latin-1") for file in files if os.path.isfile(file) and os.access(file, os.R_OK)
    ]
    return [download_cache_inputs(system, variables), installer_variables, pip_settings, constraints]
