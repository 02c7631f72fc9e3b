"""The command line: `VERB BUNDLE [ARGUMENTS]`. It reads BUNDLE/orders.json and writes BUNDLE/answer.json.

It has no bytecode, so each verb imports only what it needs.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from . import interpreters
from .protocol import InstallError, InstallOptions, Interpreter, NetworkError, Plan, say
from .tools import InstallTools, find_uv

_HINT = (
    "correct the task's requirements, ask with --python for a version that they were made for, "
    "or change them for the queue with packages.replace or packages.drop"
)


def main(verb: str, bundle: str, *arguments: str) -> None:
    orders = json.loads(Path(bundle, "orders.json").read_text("utf-8"))
    try:
        if "requests" in orders:
            _switch_interpreter(orders, [bundle, verb, bundle, *arguments])
        if verb == "alone":
            from .standalone import build_alone

            build_alone(orders, Path(bundle), *arguments)
            return
        answer = {"probe": _probe, "base": _base, "local": _local}[verb](orders, Path(bundle))
    except InstallError as failure:
        if verb == "alone":
            say(failure.message + "\nhint: " + (failure.hint or _HINT))
            sys.exit(1)
        answer = {
            "error": failure.message,
            "hint": failure.hint or _HINT,
            "network": isinstance(failure, NetworkError),
        }
    Path(bundle, "answer.json").write_text(json.dumps(answer))


def _switch_interpreter(orders: "dict[str, Any]", arguments: "list[str]") -> None:
    if os.environ.pop("TASK_AGENT_SWITCHED", None):
        return
    python = interpreters.choose(dict(orders["requests"]), find_uv(), orders["downloads"])
    if python != sys.executable:
        os.execve(python, [python, "-EB", *arguments], {**os.environ, "TASK_AGENT_SWITCHED": "1"})


def _probe(orders: "dict[str, Any]", bundle: Path) -> Any:
    return interpreters.describe()


def _base(orders: "dict[str, Any]", bundle: Path) -> Any:
    from .install.builder import BaseBuilder, plans_of

    os.chdir(orders["code"])
    tools = InstallTools(find_uv(), bundle, orders["link_mode"], orders["spare_pip"])
    python, method = Interpreter(*orders["python"]), InstallOptions(*orders["method"])
    builder = BaseBuilder(Path(orders["root"]), python, orders["on_own_packages"], method, tools)
    return builder.build(*plans_of(orders, bundle))


def _local(orders: "dict[str, Any]", bundle: Path) -> Any:
    from .install.builder import install_local
    from .install.uv_or_pip import Installer

    os.chdir(orders["code"])
    tools = InstallTools(find_uv(), bundle)  # it copies: a layer is writable, so it must share no file with the cache
    python, method = Interpreter(*orders["python"]), InstallOptions(*orders["method"])
    plan = Plan(*orders["plan"])
    install_local(Installer(Path(orders["root"]), python, orders["below"], method, tools), plan, plan.for_layer)
    return []
