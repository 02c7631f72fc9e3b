"""Starting and stopping a daemon from the command line."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from task_agent.model.errors import TaskAgentError, Unreachable
from task_agent.node.clock import boot_id
from task_agent.node.disk.files import open_log, restore_access, write_atomically
from task_agent.node.paths import Paths
from task_agent.node.service_user import become_service_user, is_service_user
from task_agent.protocol.connection import Client
from task_agent.protocol.messages import GetStatus, Interrupt
from task_agent.protocol.restarts import crash_loop
from task_agent.protocol.sockets import control_socket, listener, pid_file, supervisor_pid

START_TIMEOUT_S = 120.0
RESTART_TIMEOUT_S = 30.0
REPORT_TIMEOUT_S = 20.0
MAX_LOG_BYTES = 10 << 20
# A daemon that starts unasked outlives the shell, and every later task inherits its environment. So it takes only
# what describes the machine and the user, and nothing that one project exported.
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PATH|LANG|TZ|TMPDIR|LD_LIBRARY_PATH|NETRC|SSH_AUTH_SOCK|DBUS_SESSION_BUS_ADDRESS"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES)|KUBECONFIG|SLURM_CONF|CONDA_EXE|CONDARC|MAMBA_(EXE|ROOT_PREFIX)"
    r"|(LC_|XDG_|PIP_|UV_|SSL_CERT_|GIT_SSH|GIT_SSL|GIT_CONFIG|DOCKER_|CONTAINER).*|.*(_PROXY|_proxy|_CA_BUNDLE)"
    r"|CLEARML_(API_.*|CONFIG_FILE|WEB_HOST|FILES_HOST)"
)


def ensure_daemon(paths: Paths) -> tuple[str, ...]:
    """For a command that needs a daemon and found none. Returns the notices of one that it has started itself."""
    if paths.packaged:
        _await_service(paths)
        return ()
    if _start_user_unit(paths):
        return ()
    named = _named_in_configuration(paths)
    environment = {k: v for k, v in os.environ.items() if k in named or _OF_THE_MACHINE.fullmatch(k)}
    if environment.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):  # meant for one command, not for all tasks
        del environment["CUDA_VISIBLE_DEVICES"]
    if activated := os.environ.get("VIRTUAL_ENV"):
        folders = environment.get("PATH", "").split(os.pathsep)
        environment["PATH"] = os.pathsep.join(folder for folder in folders if folder != f"{activated}/bin")
    return start_detached(paths, environment)


def _named_in_configuration(paths: Paths) -> set[str]:
    """The variables that files use as ${NAME} or ${?NAME}."""
    names = set()
    for file in (paths.config / "agent.conf", *paths.config.glob("queues.d/*.conf")):
        with suppress(OSError):  # the daemon says what is wrong with it
            names.update(re.findall(r"\$\{\??\s*(\w+)\s*\}", file.read_text(errors="replace")))
    return names


def _await_service(paths: Paths) -> None:
    """The service is not ours to start, but a restart or an upgrade is waited for."""
    deadline = time.monotonic() + RESTART_TIMEOUT_S
    ask = ["systemctl", "show", "--property=ActiveState,Result", "task-agent.service"]
    while not listener(control_socket(paths)):
        unit = subprocess.run(ask, capture_output=True, text=True).stdout if paths.under_systemd else ""
        if not re.search(r"^ActiveState=(active|activating|deactivating)$", unit, re.MULTILINE):
            raise Unreachable("the task-agent service is not running", f"start it with: {paths.start_command}")
        if "Result=exit-code" in unit or time.monotonic() > deadline:
            raise Unreachable("the task-agent service fails to start", "`sudo task-agent doctor` says why")
        time.sleep(0.2)


def _start_user_unit(paths: Paths) -> bool:
    """A daemon beside the unit would keep it from starting, and would lack its watchdog and cgroup."""
    enabled = paths.config.parent / "systemd/user/default.target.wants/task-agent.service"
    if "TASK_AGENT_STATE_DIR" in os.environ or not enabled.exists() or paths != Paths.find():
        return False
    return subprocess.run(["systemctl", "--user", "start", "task-agent.service"], capture_output=True).returncode == 0


def take_charge(paths: Paths, verb: str = "start") -> None:
    """Before starting or stopping a daemon. The service is left to systemd, and never runs as another user."""
    if not (is_service_user(paths) if paths.under_systemd else become_service_user(paths)):
        how = f"systemctl {verb} task-agent" if paths.under_systemd else "the same command"
        raise Unreachable("on this machine the daemon is a service", f"run as root: {how}")


def start_detached(paths: Paths, environment: Mapping[str, str]) -> tuple[str, ...]:
    """Returns its notices once a daemon answers: this one, or another that was started at the same moment."""
    take_charge(paths)
    with suppress(FileNotFoundError):
        restore_access(paths.state)  # a task may have closed it while no daemon was there to undo that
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
        # Until the supervisor has the lock, the record may be the last daemon's.
        if supervisor_pid(paths) and (problem := crash_loop(paths, "dispatcher", time.monotonic())):
            raise Unreachable(problem, f"the daemon keeps trying; its log is {log}")
        time.sleep(0.01)
    with suppress(TaskAgentError):  # whatever is wrong, the caller's own request meets it too
        return Client(paths).call(GetStatus()).notices
    return ()


def stop_daemon(paths: Paths) -> bool:
    """Returns whether one was running. Its tasks go on."""
    if (pid := supervisor_pid(paths)) is None:
        return False
    take_charge(paths, "stop")
    os.kill(pid, signal.SIGTERM)
    while supervisor_pid(paths) == pid:
        time.sleep(0.02)
    return True


def interrupt_tasks(paths: Paths) -> None:
    """For a shutdown. Tasks outlive a stopped daemon, so one is started for them if need be, and takes no new task."""
    absent = supervisor_pid(paths) is None
    if absent:
        from task_agent.dispatcher.store import Store
        from task_agent.node.attempts import live_attempts

        take_charge(paths)
        known = Store(paths, read_only=True).open_attempts.values()
        if all(attempt.outcome for attempt in known) and not live_attempts.registered(paths):
            return
        write_atomically(paths.interrupted, boot_id().encode())
        start_detached(paths, os.environ)
    client = Client(paths)
    client.call(Interrupt(), timeout_s=None)
    # Reports are durable, but until they are sent a server shows the tasks as running, perhaps for days.
    deadline = time.monotonic() + REPORT_TIMEOUT_S
    while client.call(GetStatus()).unreported and time.monotonic() < deadline:
        time.sleep(0.1)
    if absent:
        stop_daemon(paths)


def crashed(paths: Paths) -> bool:
    """With no daemon running: whether the last one ended without being asked to."""
    return pid_file(paths).exists() and pid_file(paths).stat().st_size > 0
