"""Starting and stopping the daemon on this machine."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from task_agent.client.core import Client
from task_agent.dispatcher.profile_marks import abandon, live_marks
from task_agent.model.errors import TaskAgentError, Unreachable
from task_agent.node.clock import boot_id
from task_agent.node.disk.files import open_log, restore_access, write_atomically
from task_agent.node.paths import Paths
from task_agent.node.service_user import become_service_user, is_service_user
from task_agent.protocol.restarts import crash_loop
from task_agent.protocol.sockets import control_socket, listener_identity, pid_file, supervisor_pid

START_TIMEOUT_S = 120.0
RESTART_TIMEOUT_S = 30.0
REPORT_TIMEOUT_S = 20.0
MAX_LOG_BYTES = 10 << 20
# A daemon that starts unasked outlives the shell, and every later task inherits its environment. So it takes only
# what describes the machine and the user, and nothing that one project exported.
_MACHINE_VARIABLES = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PATH|LANG|TZ|TMPDIR|LD_LIBRARY_PATH|NETRC|SSH_AUTH_SOCK|DBUS_SESSION_BUS_ADDRESS"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES)|KUBECONFIG|SLURM_CONF|CONDA_EXE|CONDARC|MAMBA_(EXE|ROOT_PREFIX)"
    r"|(LC_|XDG_|PIP_|UV_|SSL_CERT_|GIT_SSH|GIT_SSL|GIT_CONFIG|DOCKER_|CONTAINER).*|.*(_PROXY|_proxy|_CA_BUNDLE)"
    r"|CLEARML_(API_.*|CONFIG_FILE|WEB_HOST|FILES_HOST)"
)


def ensure_daemon(paths: Paths, variables: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """Start a daemon for a caller that needs one and found none. The packaged service is only waited for.

    Args:
        paths: The daemon's folders.
        variables: The user's environment. The daemon gets only those that describe the machine, and those that its
            configuration files name.

    Returns:
        The daemon's notices, if it was started here and not by systemd.

    Raises:
        Unreachable: It did not start, or the service is not running.
    """
    if paths.packaged:
        _await_service(paths)
        return ()
    if _start_user_unit(paths, variables):
        return ()
    return start_detached(paths, _daemon_environment(paths, variables))


def restart_if_crashed(paths: Paths, variables: Mapping[str, str]) -> bool:
    """Start the daemon again if the last one ended without being asked to. Return whether it is back."""
    if pid_file(paths).exists() and pid_file(paths).stat().st_size > 0:
        with suppress(Unreachable):  # the service is not ours to start, and comes back by itself
            ensure_daemon(paths, variables)
            return True
    return False


def _daemon_environment(paths: Paths, variables: Mapping[str, str]) -> dict[str, str]:
    named = _variables_in_configuration(paths)
    environment = {k: v for k, v in variables.items() if k in named or _MACHINE_VARIABLES.fullmatch(k)}
    if environment.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):  # meant for one command, not for all tasks
        del environment["CUDA_VISIBLE_DEVICES"]
    if activated := variables.get("VIRTUAL_ENV"):
        folders = environment.get("PATH", "").split(os.pathsep)
        environment["PATH"] = os.pathsep.join(folder for folder in folders if folder != f"{activated}/bin")
    return environment


def _variables_in_configuration(paths: Paths) -> set[str]:
    """Return the names that the configuration files use as ${NAME} or ${?NAME}."""
    names = set()
    for file in (paths.config / "agent.conf", *paths.config.glob("queues.d/*.conf")):
        with suppress(OSError):  # the daemon says what is wrong with it
            names.update(re.findall(r"\$\{\??\s*(\w+)\s*\}", file.read_text(errors="replace")))
    return names


def _await_service(paths: Paths) -> None:
    """Wait for the packaged service during a restart or an upgrade. Raises Unreachable if it is stopped or fails."""
    deadline = time.monotonic() + RESTART_TIMEOUT_S
    query = ["systemctl", "show", "--property=ActiveState,Result", "task-agent.service"]
    while not listener_identity(control_socket(paths)):
        unit = subprocess.run(query, capture_output=True, text=True).stdout if paths.under_systemd else ""
        if not re.search(r"^ActiveState=(active|activating|deactivating)$", unit, re.MULTILINE):
            raise Unreachable("the task-agent service is not running", f"start it with: {paths.start_command}")
        if "Result=exit-code" in unit or time.monotonic() > deadline:
            raise Unreachable("the task-agent service fails to start", "`sudo task-agent doctor` says why")
        time.sleep(0.2)


def _start_user_unit(paths: Paths, variables: Mapping[str, str]) -> bool:
    """Start the user's systemd unit if it is enabled, and return whether that worked.

    A daemon beside the unit would keep it from starting, and would lack its watchdog and cgroup.
    """
    enabled = paths.config.parent / "systemd/user/default.target.wants/task-agent.service"
    if "TASK_AGENT_STATE_DIR" in variables or not enabled.exists() or paths != Paths.find():
        return False
    start = ["systemctl", "--user", "start", "task-agent.service"]
    return subprocess.run(start, env=variables, capture_output=True).returncode == 0


def require_daemon_control(paths: Paths, verb: str = "start") -> None:
    """Make sure that this process may start or stop the daemon.

    Without systemd, root becomes the packaged service's user, since the service never runs as another.

    Raises:
        Unreachable: The daemon is the packaged service, which systemd or root must control. The hint names `verb`.
    """
    if not (is_service_user(paths) if paths.under_systemd else become_service_user(paths)):
        how = f"systemctl {verb} task-agent" if paths.under_systemd else "the same command"
        raise Unreachable("on this machine the daemon is a service", f"run as root: {how}")


def start_detached(paths: Paths, environment: Mapping[str, str]) -> tuple[str, ...]:
    """Start a daemon in the background, and wait until it answers, or another that was started at the same moment.

    Args:
        paths: The daemon's folders.
        environment: All of the daemon's variables, which its tasks inherit.

    Returns:
        The daemon's notices.

    Raises:
        Unreachable: It did not start, or this process may not start it.
    """
    require_daemon_control(paths)
    with suppress(FileNotFoundError):
        restore_access(paths.state)  # a task may have closed it while no daemon was there to undo that
    paths.create()
    log = paths.state / "daemon.log"
    if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
        log.replace(f"{log}.1")
    with open(open_log(log), "ab") as output:
        log_start = output.tell()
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
    while not listener_identity(control_socket(paths)):
        failed = process.poll() is not None and supervisor_pid(paths) is None
        if failed or time.monotonic() > deadline:
            logged = log.read_bytes()[log_start:][-2000:].decode(errors="replace").strip()
            raise Unreachable(f"the daemon did not start: {logged}")
        # Until the supervisor has the lock, the record may be the last daemon's.
        if supervisor_pid(paths) and (problem := crash_loop(paths, "dispatcher", time.monotonic())):
            raise Unreachable(problem, f"the daemon keeps trying; its log is {log}")
        time.sleep(0.01)
    with suppress(TaskAgentError), Client(paths) as client:  # the caller's own request meets any error too
        return client.status().notices
    return ()


def stop_daemon(paths: Paths) -> None:
    """Stop the daemon if one is running, and wait until it has exited. Its tasks go on.

    Raises:
        Unreachable: This process may not stop it.
    """
    pid = supervisor_pid(paths)
    if pid is None:
        return
    require_daemon_control(paths, "stop")
    os.kill(pid, signal.SIGTERM)
    while supervisor_pid(paths) == pid:
        time.sleep(0.02)


def stop_daemon_and_held_profiles(paths: Paths) -> list[str]:
    """Stop the daemon, and end the profiles held by foreground commands, which would otherwise start it again.

    Returns:
        The workers of the other profiles, which return with the next daemon.

    Raises:
        Unreachable: This process may not stop it.
    """
    require_daemon_control(paths, "stop")
    marks = live_marks(paths)
    for mark in marks:
        if mark.held:
            abandon(paths, mark.profile)
    stop_daemon(paths)
    return sorted({mark.worker for mark in marks if not mark.held})


def interrupt_tasks(paths: Paths, variables: Mapping[str, str] = os.environ) -> None:
    """Stop the tasks on this machine before a shutdown, and wait until they have ended and been reported.

    Tasks outlive a stopped daemon, so one is started for them if need be. It starts no task, and is stopped again.

    Args:
        paths: The daemon's folders.
        variables: The environment of such a daemon.

    Raises:
        Unreachable: A daemon is needed and cannot be started.
    """
    was_stopped = supervisor_pid(paths) is None
    if was_stopped:
        from task_agent.dispatcher.store import Store
        from task_agent.node.attempts import live_attempts

        require_daemon_control(paths)
        known = Store(paths, read_only=True).open_attempts.values()
        if all(attempt.outcome for attempt in known) and not live_attempts.registered(paths):
            return
        write_atomically(paths.interrupted, boot_id().encode())
        start_detached(paths, variables)
    with Client(paths) as client:
        client.interrupt()
        # Reports are durable, but until they are sent a server shows the tasks as running, perhaps for days.
        deadline = time.monotonic() + REPORT_TIMEOUT_S
        while client.status().unreported and time.monotonic() < deadline:
            time.sleep(0.1)
    if was_stopped:
        stop_daemon(paths)
