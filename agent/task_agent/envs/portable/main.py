"""The command line: `COMMAND BUNDLE [ARGUMENTS]`. It reads a request in the folder BUNDLE, and writes its reply there.

The program has no bytecode, so each command imports only what it needs.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any, Callable

from . import interpreters, protocol
from .protocol import BaseManifest, InstallError, InstallRequest, Interpreter, NetworkError, say
from .tools import InstallTools, find_uv

_DEFAULT_HINT = (
    "correct the task's requirements, ask with --python for a version that they were made for, "
    "or change them for the queue with packages.replace or packages.drop"
)


def main(command: str, folder: str, *arguments: str) -> None:
    bundle = Path(folder)
    if command == "standalone":
        _standalone(bundle, *arguments)
        return
    run = {"probe": _probe, "base": _base, "layer": _layer}[command]
    try:
        reply: dict[str, object] = {"result": run(bundle)}
    except InstallError as error:
        reply = {"error": [error.message, error.hint or _DEFAULT_HINT], "is_network": isinstance(error, NetworkError)}
    (bundle / protocol.REPLY_FILE).write_text(json.dumps(reply))


def _probe(bundle: Path) -> Interpreter:
    request = _read_request(bundle, protocol.PythonRequest)
    _switch_interpreter(lambda: interpreters.choose(request))
    return interpreters.describe()


def _base(bundle: Path) -> None:
    from .install.builder import BaseBuilder

    request: InstallRequest = _read_request(bundle, InstallRequest)
    os.chdir(request.code)
    tools = InstallTools(find_uv(), bundle, request.link_mode, request.spare_pip)
    BaseBuilder(Path(request.base), request.python, request.options, tools).build(request.plans)


def _layer(bundle: Path) -> None:
    from .install.builder import install_local
    from .install.uv_or_pip import Installer

    request: InstallRequest = _read_request(bundle, InstallRequest)
    os.chdir(request.code)
    tools = InstallTools(find_uv(), bundle)  # it copies: a layer is writable, so it must share no file with the cache
    base = Path(request.base)
    plan = request.plans[BaseManifest.load(base).plan]
    install_local(Installer(Path(request.layer), request.python, request.options, tools, base), plan, plan.for_layer)


def _standalone(bundle: Path, code: str, folder: str, *flags: str) -> None:
    from . import standalone

    request: protocol.StandaloneRequest = _read_request(bundle, protocol.StandaloneRequest)
    root = Path(os.path.abspath(folder))
    try:
        _switch_interpreter(lambda: standalone.choose_python(request.python, root))
        os.chdir(code)
        standalone.build(request, root, globally="--globally" in flags)
    except InstallError as error:
        say(f"{error.message}\nhint: {error.hint or _DEFAULT_HINT}")
        sys.exit(1)


def _read_request(bundle: Path, kind: type) -> Any:
    text = (bundle / protocol.REQUEST_FILE).read_text("utf-8")
    return protocol.from_json(kind, json.loads(text.replace(protocol.BUNDLE_URL, bundle.as_uri())))


def _switch_interpreter(choose: "Callable[[], str]") -> None:
    """Start this program again on the interpreter that `choose` returns, unless it already runs on that one."""
    if os.environ.pop("TASK_AGENT_SWITCHED", None):
        return
    python = choose()
    if python != sys.executable:
        os.execve(python, [python, "-EB", *sys.argv], {**os.environ, "TASK_AGENT_SWITCHED": "1"})
