"""Translating clearml.conf's Python and package keys into the `packages`, `venv` and `conda` sections of a queue."""

import re
import shutil

from task_agent.clearml.config.conf import SWITCHES, Conf
from task_agent.config.tree import Tree, put
from task_agent.model.package_settings import PackageSettings

PM = "agent.package_manager."
_CONDA_CHANNELS = ["pytorch", "conda-forge", "nvidia", "defaults"]
_SELECTORS = {"--extra": "extras", "--extras": "extras", "-E": "extras", "--group": "groups", "--with": "groups"}
# These change only the output of uv or poetry, or ask for what the agent does anyway.
_HARMLESS = re.compile(r"-[qvn]+|--(quiet|verbose|frozen|locked|sync|no-(sync|interaction|ansi|progress|cache))")
_BUILD_SCRIPT = """\
export CLEARML_GIT_ROOT="$TASK_AGENT_CODE_DIR" CLEARML_VENV_PATH="$TASK_AGENT_ENV_DIR"
export CLEARML_TASK_SCRIPT_ENTRY="$TASK_AGENT_ENTRY_POINT" CLEARML_TASK_WORKING_DIR="$TASK_AGENT_WORKING_DIR"
export CLEARML_CUSTOM_BUILD_OUTPUT="$TASK_AGENT_BUILD_OUTPUT"
script="{}"
if [ -f "$script" ]; then "$script"; else echo "there is no $script, so the usual build follows"; fi
"""


def manager(conf: Conf) -> str:
    """Return the configured package manager: pip, conda, poetry or uv."""
    for name in ("uv", "poetry"):
        if conf.switch(f"CLEARML_AGENT_FORCE_{name.upper()}"):
            return name
    name = conf.text(PM + "type", "pip").lower()
    if name not in ("pip", "conda", "poetry", "uv"):
        raise conf.invalid(PM + "type", f"there is no package manager {name!r}", "choose pip, conda, poetry or uv")
    return name


def package_keys(conf: Conf, backend: str, in_image: bool) -> Tree:
    """Return the queue's keys. With `in_image`, those that describe this machine's Python and CUDA are left out."""
    last = [*conf.items(PM + "post_packages"), *conf.items(PM + "post_optional_packages")]
    packages: Tree = {
        "source": _source(conf),
        "extra_index_urls": conf.items(PM + "extra_index_url"),
        "pip_arguments": conf.words(PM + "extra_pip_install_flags"),
        "index_strategy": conf.switch(PM + "uv_unsafe_best_match") and "unsafe-best-match",
        "build_last": last and list(dict.fromkeys([*PackageSettings().build_last, *last])),
        "python_mismatch": conf.switch("agent.ignore_requested_python_version") and "ignore",
        **_selected(conf),
        **_torch(conf),
    }
    if not in_image:  # these describe this machine, not the image
        packages["python"] = _interpreter(conf, "agent.python_binary") or _default_python(conf)
        packages["cuda_version"] = _cuda_version(conf)
        packages["system_packages"] = conf.switch(PM + "system_site_packages")
    keys: Tree = {"packages": {name: value for name, value in packages.items() if value}}
    optional = _optional(conf)
    if optional != PackageSettings().optional:
        keys["packages"]["optional"] = list(optional)
    if in_image and not conf.switch("CLEARML_AGENT_FORCE_SYSTEM_SITE_PACKAGES", True):
        keys["packages"]["system_packages"] = conf.switch(PM + "system_site_packages")
    if conf.switch(PM + "force_upgrade"):
        keys["packages"]["refresh"] = 0
    _existing_environment(conf, keys, backend)

    if script := conf.text("agent.custom_build_script"):
        if backend != "venv":
            hint = "remove it, or move its steps to agent.extra_docker_shell_script or the queue's hooks.before"
            raise conf.invalid("agent.custom_build_script", f"it is not supported with {backend}", hint)
        put(keys, "venv.build_script", _BUILD_SCRIPT.format(re.sub(r'["`\\]', r"\\\g<0>", conf.expand(script))))
    if backend == "conda":
        put(keys, "conda.channels", conf.items(PM + "conda_channels") or _CONDA_CHANNELS)
        put(keys, "conda.image_as_base", conf.switch(PM + "conda_env_as_base_docker"))
        if conf.switch(PM + "use_conda_base_env"):
            put(keys, "conda.base", "base")
    return keys


def _optional(conf: Conf) -> tuple[str, ...]:
    key = PM + "priority_optional_packages"
    first = PackageSettings().optional if conf.value(key) is None else conf.items(key)
    return (*first, *conf.items(PM + "post_optional_packages"))


def _source(conf: Conf) -> str | None:
    """Return the value of `packages.source`, or None for the default."""
    if conf.switch("CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL") or conf.switch("agent.standalone_mode"):
        return "none"
    if conf.switch(PM + "force_repo_requirements_txt"):
        return "repository"
    if manager(conf) in ("uv", "poetry"):
        return "project"
    return "original" if conf.switch(PM + "force_original_requirements") else None


def _existing_environment(conf: Conf, keys: Tree, backend: str) -> None:
    """Update `keys` for the CLEARML_AGENT_SKIP_* variables, which ask for an existing Python of any version."""
    name = "CLEARML_AGENT_SKIP_PIP_VENV_INSTALL"
    switch = SWITCHES.get(conf.text(name, "0").lower())  # None: it names an interpreter
    if switch is False and keys["packages"].get("source") != "none":
        return
    keys["packages"].update(python_mismatch="ignore", system_packages=True)
    if backend in ("docker", "podman"):
        if switch is None:
            put(keys, f"{backend}.python", conf.text(name))
    elif backend == "venv":
        chosen = _interpreter(conf, name if switch is None else "agent.python_binary")
        if python := chosen or shutil.which("python3", path=conf.text("PATH")):
            put(keys, "venv.base", python)


def _interpreter(conf: Conf, key: str) -> str:
    """Return the path of the interpreter that the key names, or its version if it is not on PATH."""
    name = conf.text(key)
    if not name or "/" in name:
        return conf.path(key)
    if found := shutil.which(name, path=conf.text("PATH")):
        return found
    if version := re.fullmatch(r"(?:python)?(3\.\d+)", name):
        return version[1]
    raise conf.invalid(key, f"{name} is not on PATH", "give the interpreter's full path")


def _default_python(conf: Conf) -> str:
    version = conf.text("agent.default_python")
    return "3.10" if version == "3.1" else version  # what HOCON makes of 3.10 without quotes


def _cuda_version(conf: Conf) -> str | None:
    """Return "12.1" for 12.1, 12.1.1 or 121; or None for 0, which asks for detection."""
    text = conf.text("agent.cuda_version", "0")
    match = re.fullmatch(r"(\d+)\.(\d+)[\d.]*|(1\d|[7-9]|\d\d(?=\d))(\d)?", text)
    if not match and text != "0":
        raise conf.invalid("agent.cuda_version", f"{text!r} is no CUDA version", 'write it as "12.1"')
    return f"{match[1] or match[3]}.{match[2] or match[4] or 0}" if match else None


def _torch(conf: Conf) -> Tree:
    if conf.switch("agent.cpu_only") or conf.text(PM + "pytorch_resolve").lower() == "none":
        return {"torch_index": "none", "allow_cpu_torch": True}
    for key, slot in (("extra_index_url_template", "cu{}"), ("rocm_extra_index_url_template", "rocm{}.{}")):
        if template := conf.text(PM + key):
            if slot not in template:
                raise conf.invalid(PM + key, f"it lacks {slot}", f'write it like "https://mirror.example/whl/{slot}/"')
            return {"torch_index": template.replace(slot, "{flavour}")}
    return {}


def _selected(conf: Conf) -> Tree:
    """Return the extras and groups that the configured arguments for uv or poetry select."""
    keys = {"uv": ("uv_sync_extra_args", "uv_run_extra_args"), "poetry": ("poetry_install_extra_args",)}
    selected: Tree = {"extras": [], "groups": []}
    for key in keys.get(manager(conf), ()):
        words = iter(conf.words(PM + key))
        for word in words:
            flag, _, value = word.partition("=")
            if flag in _SELECTORS:
                selected[_SELECTORS[flag]] += (value or next(words, "")).replace(",", " ").split()
            elif not _HARMLESS.fullmatch(word):
                hint = "remove it; name extras and groups one by one, and see docs/environments.md for the rest"
                raise conf.invalid(PM + key, f"{flag} is not supported", hint)
    return selected
