"""Starting and stopping a daemon from the command line."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from task_agent.host.files import open_log
from task_agent.host.paths import Paths
from task_agent.ipc.sockets import control_socket, listener, pid_file, supervisor_pid
from task_agent.model.errors import Unreachable

START_TIMEOUT_S = 120.0
MAX_LOG_BYTES = 10 << 20
# A daemon that starts unasked outlives the shell, and every later task inherits its environment. So it takes only
# what describes the machine and the user, and nothing that one project exported.
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PATH|LANG|TZ|TMPDIR|LD_LIBRARY_PATH|NETRC|SSH_AUTH_SOCK|DBUS_SESSION_BUS_ADDRESS"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES)|KUBECONFIG|SLURM_CONF|CONDA_EXE|CONDARC|MAMBA_(EXE|ROOT_PREFIX)"
    r"|(LC_|XDG_|PIP_|UV_|SSL_CERT_|GIT_SSH|GIT_SSL|GIT_CONFIG|DOCKER_|CONTAINER).*|.*(_PROXY|_proxy|_CA_BUNDLE)"
    r"|CLEARML_(API_.*|CONFIG_FILE|WEB_HOST|FILES_HOST)"
)


def ensure_daemon(paths: Paths) -> None:
    """For a command that needs a daemon and found none."""
    environment = {name: value for name, value in os.environ.items() if _OF_THE_MACHINE.fullmatch(name)}
    if activated := os.environ.get("VIRTUAL_ENV"):
        folders = environment.get("PATH", "").split(os.pathsep)
        environment["PATH"] = os.pathsep.join(folder for folder in folders if folder != f"{activated}/bin")
    start_detached(paths, environment)


def start_detached(paths: Paths, environment: Mapping[str, str]) -> None:
    """Returns once a daemon answers: this one, or another that was started at the same moment."""
    paths.create()
    log = paths.state / "daemon.log"
    if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
        log.replace(f"{log}.1")
    with open(open_log(log), "ab") as output:
        begin = output.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "task_agent.supervisor"],
            env={**environment, **paths.environment()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            start_new_session=True,
        )
    deadline = time.monotonic() + START_TIMEOUT_S
    while not listener(control_socket(paths)):
        failed = process.poll() is not None and supervisor_pid(paths) is None
        if failed or time.monotonic() > deadline:
            said = log.read_bytes()[begin:][-2000:].decode(errors="replace").strip()
            raise Unreachable(f"the daemon did not start: {said}")
        time.sleep(0.01)


def stop_daemon(paths: Paths) -> bool:
    """Returns whether one was running. Its tasks go on."""
    if (pid := supervisor_pid(paths)) is None:
        return False
    os.kill(pid, signal.SIGTERM)
    while supervisor_pid(paths) == pid:
        time.sleep(0.02)
    return True


def crashed(paths: Paths) -> bool:
    """With no daemon running: whether the last one ended without being asked to."""
    return pid_file(paths).exists() and pid_file(paths).stat().st_size > 0
