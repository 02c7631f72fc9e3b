"""The checks of `task-agent doctor`. They run with the daemon's user and environment, since tasks get those."""

import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from shlex import quote

import psutil

from task_agent import __version__
from task_agent.backend import Check
from task_agent.backend.loading import make_backend
from task_agent.client import Client
from task_agent.config.loading import load_settings
from task_agent.dispatcher.active_settings import Profiles
from task_agent.dispatcher.recovery.reports import recovery_reports
from task_agent.dispatcher.scheduling.gpus import gpu_inventory
from task_agent.dispatcher.scheduling.placement import GpuInventory, Placement, place_all
from task_agent.dispatcher.store import Store
from task_agent.model.errors import TaskAgentError
from task_agent.model.settings import AgentSettings, MetricsSettings, QueueSettings
from task_agent.model.units import format_size
from task_agent.node.disk.space import folder_low_on_space, read_only_disk
from task_agent.node.gpus import driver_version
from task_agent.node.paths import SERVICE_USER, Paths
from task_agent.node.service_user import become_service_user, is_service_user
from task_agent.plugins import load_plugin
from task_agent.protocol.sockets import supervisor_pid

TIMEOUT_S = 15.0
_ASSIGNMENT = re.compile(r"""^[ \t]*(\w+)=(["']?)(.*?)\2[ \t]*$""", re.MULTILINE)
_DRIVER_FIX = "sudo apt install nvidia-driver (Ubuntu: sudo ubuntu-drivers install); after a driver upgrade, reboot"


def run_checks(paths: Paths) -> Iterator[Check]:
    """Yield each check's result. This replaces the process's environment, and root becomes the service's user."""
    if problem := read_only_disk(paths):
        yield Check("disk", False, problem, "repair its file system, and mount it writable")
        return
    environment = _daemon_variables(paths)  # before becoming its user, since its file may be root's alone
    os.environ.clear()
    os.environ.update(environment)
    if paths.under_systemd and paths.state.stat().st_uid != pwd.getpwnam(SERVICE_USER).pw_uid:  # a new disk
        fix = f"sudo install -d -m 750 -o {SERVICE_USER} -g {SERVICE_USER} {paths.state}"
        yield Check("permissions", False, f"{paths.state} does not belong to the user {SERVICE_USER}", fix)
        return
    if not become_service_user(paths):
        yield from _check_daemon(paths)
        yield Check("the rest", True, "not checked, as that needs the service's rights: sudo task-agent doctor")
        return
    permissions = _check_permissions(paths)
    yield permissions
    if not permissions.ok:
        return
    yield _check_git()
    try:
        settings = load_settings(paths.config)
        store = Store(paths, read_only=True)
        profiles = store.retry_after_rebuild(lambda: store.recall("profiles", Profiles)) or {}
    except TaskAgentError as error:
        yield Check("configuration", False, error.message, error.hint or "correct that, then: task-agent config check")
        return
    queues = [*settings.queues.values(), *(queue for profile in profiles.values() for queue in profile)]
    yield Check("configuration", True, f"{paths.config}, with the queues {', '.join(q.name for q in queues)}")
    yield _check_disk(paths, settings.agent)
    machine = gpu_inventory(settings.agent.gpus)
    yield _check_gpus(machine)
    explained: set[str] = set()  # queues that have had their failure, so that one cause makes one line
    for check, names in _probe_plugins(paths, queues).items():
        explained.update(() if check.ok else names)
        yield replace(check, subject=f"{check.subject} (queue {', '.join(names)})")
    for name, placement in place_all(queues, machine).items():
        if name not in explained and (problem := _gpu_problem(placement, machine)):
            explained.add(name)
            fix = f"name GPUs that `nvidia-smi -L` lists in {paths.config}/queues.d, then: task-agent reload"
            yield Check(f"queue {name}", False, problem, _DRIVER_FIX if machine.expects_gpus else fix)
    if supervisor_pid(paths) is None:  # a running daemon says these itself
        yield from _check_database(paths, store)
    yield from _check_daemon(paths, explained)
    if settings.agent.metrics.port and supervisor_pid(paths):
        yield _check_metrics(paths, settings.agent.metrics)


def _run_probe(subject: str, probe: Callable[[], Iterable[Check]]) -> list[Check]:
    """Return the probe's checks, or a failed check if it raises, so that it cannot hide the others."""
    try:
        return list(probe())
    except TaskAgentError as error:
        return [Check(subject, False, error.message, error.hint or "task-agent config check")]
    except Exception as error:
        return [Check(subject, False, f"the check itself failed: {error!r}", "report this as a bug")]


def _daemon_variables(paths: Paths) -> dict[str, str]:
    """Return the running daemon's variables, or else those that a new one would get."""
    if pid := supervisor_pid(paths):
        with suppress(psutil.Error):
            return psutil.Process(pid).environ()
    if not paths.under_systemd:
        return dict(os.environ)
    environment = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"}
    with suppress(OSError):
        text = (paths.config / "environment").read_text(errors="replace")
        environment.update((name, value) for name, _, value in _ASSIGNMENT.findall(text))
    return environment


def _check_permissions(paths: Paths) -> Check:
    with suppress(OSError):  # named below
        paths.create()
    user = pwd.getpwuid(os.geteuid()).pw_name if paths.packaged else "$USER"
    needed = [paths.state, paths.run, paths.tasks, paths.cache, paths.internal]
    with suppress(OSError):
        needed += [*paths.internal.iterdir(), *paths.cache.iterdir()]
    for path in needed:
        if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK):
            name = quote(str(path))
            fix = f"sudo chown -R {user}: {name}; sudo chmod u+rwX {name}"
            if not os.path.exists(path):
                fix = f"sudo install -d -m 700 -o {user} {name}"
            return Check("permissions", False, f"the daemon cannot write to {path}", fix)
    if paths.state.stat().st_mode & paths.run.stat().st_mode & 0o001:
        return Check("permissions", False, "every user can submit tasks", f"sudo chmod o-rwx {quote(str(paths.run))}")
    return Check("permissions", True, f"{paths.state} is writable, and closed to others")


def _check_git() -> Check:
    if not shutil.which("git"):
        return Check("git", False, "it is not on the daemon's PATH", "sudo apt install git")
    result = subprocess.run(["git", "--version"], capture_output=True, text=True, cwd="/")
    if result.returncode:
        return Check("git", False, result.stderr.strip(), "sudo apt install --reinstall git")
    lfs = "with LFS" if shutil.which("git-lfs") else "without LFS (sudo apt install git-lfs)"
    return Check("git", True, f"{result.stdout.strip().removeprefix('git ')}, {lfs}")


def _check_disk(paths: Paths, agent: AgentSettings) -> Check:
    if folder := folder_low_on_space(paths, agent.disk):
        room = os.statvfs(folder)
        detail = f"{folder} has only {format_size(room.f_bavail * room.f_frsize)} and {room.f_favail} inodes free"
        return Check("disk", False, detail, "task-agent cache prune; task-agent rm ID")
    detail = f"{format_size(shutil.disk_usage(paths.tasks).free)} free"
    if paths.tasks.stat().st_dev != paths.cache.stat().st_dev:
        detail += "; the cache is on another file system, which makes checkouts slower"
    return Check("disk", True, detail)


def _check_database(paths: Paths, store: Store) -> Iterator[Check]:
    if damage := store.retry_after_rebuild(store.db.doubt) or store.db.files.find_damage(commits=0):
        yield Check("database", False, f"it needs repair: {damage}", f"a start does that: {paths.start_command}")
    for report in recovery_reports(paths):
        yield Check("database", not report.lost_something, report.text, "check those tasks, then delete that folder")


def _check_gpus(machine: GpuInventory) -> Check:
    if machine.expects_gpus:
        return Check("GPUs", False, f"there is an NVIDIA card, but {machine.no_gpus}", _DRIVER_FIX)
    found = ", ".join(f"{gpu.id} ({gpu.name or 'declared, not detected'})" for gpu in machine.gpus)
    version = driver_version()
    driver = f"; driver {version}" if version else ""
    return Check("GPUs", True, (found or "none; tasks run on the CPU") + driver)


def _gpu_problem(placement: Placement, machine: GpuInventory) -> str | None:
    """Return why the queue lacks GPUs. The daemon uses the groups that exist, which would hide a typo in another."""
    groups = () if placement.cluster or placement.queue.gpu_groups == "auto" else placement.queue.gpu_groups
    missing = [name for group in groups for name in group.split(",") if not machine.find(name)]
    return placement.problem or (f"this machine has no GPU {missing[0]}" if missing else None)


def _probe_plugins(paths: Paths, queues: Sequence[QueueSettings]) -> dict[Check, list[str]]:
    """Probe backends and sources in parallel, and return each distinct check with the queues that it applies to."""

    def probe_backend(queue: QueueSettings) -> list[Check]:
        return make_backend(queue, paths).probe(thorough=True)

    def probe_source(queue: QueueSettings) -> list[Check]:
        return list(load_plugin("source", queue.source).probe(queue))

    probes: dict[object, tuple[str, Callable[[], list[Check]], list[str]]] = {}
    for queue in queues:
        alike = (queue.backend, repr(queue.sections.get(queue.backend)))
        probes.setdefault(alike, (queue.backend, partial(probe_backend, queue), []))[2].append(queue.name)
        probes[queue.name] = (queue.source, partial(probe_source, queue), [queue.name])
    affected: dict[Check, list[str]] = {}
    with ThreadPoolExecutor() as pool:
        running = [(pool.submit(_run_probe, subject, probe), names) for subject, probe, names in probes.values()]
        for answer, names in running:
            for check in answer.result():
                affected.setdefault(check, []).extend(names)
    return affected


def _check_metrics(paths: Paths, metrics: MetricsSettings) -> Check:
    where = f"{metrics.address} port {metrics.port}"
    with suppress(psutil.Error):
        for child in psutil.Process(supervisor_pid(paths)).children():
            if any(
                each.status == psutil.CONN_LISTEN and each.laddr[1] == metrics.port for each in child.net_connections()
            ):
                return Check("metrics", True, where)
    fix = f"task-agent reload; if `ss -ltnp sport = {metrics.port}` shows another program, change metrics.port"
    return Check("metrics", False, f"the daemon does not listen on {where}", fix)


def _check_daemon(paths: Paths, explained: Collection[str] = ()) -> Iterator[Check]:
    log = "journalctl -u task-agent" if paths.under_systemd else f"less {quote(str(paths.state))}/daemon.log"
    restart = f"task-agent daemon --stop; {paths.start_command}"
    restart = "sudo systemctl restart task-agent" if paths.under_systemd else restart
    if supervisor_pid(paths) is None:
        detail = "not running" if paths.packaged else "not running; `task-agent run` starts it"
        yield Check("daemon", not paths.packaged, detail, paths.start_command)
        return
    client = Client(paths, timeout_s=TIMEOUT_S)
    try:
        status = client.status()
    except TaskAgentError as error:
        yield Check("daemon", False, error.message, f"{log}; {restart}")
        return
    detail = f"version {status.version}, pid {status.supervisor.pid}"
    if status.version != __version__:
        yield Check("daemon", False, f"{detail}, but this command is {__version__}", restart)
    else:
        yield Check("daemon", True, f"{detail}; drained until `task-agent resume`" if status.draining else detail)
    for problem in status.problems:
        yield Check("daemon", False, problem, f"fix that, then: task-agent reload; for more: {log}")
    for notice in status.notices:
        yield Check("daemon", True, notice)
    with suppress(TaskAgentError):  # a slow server: the last result is shown
        client.find_deleted_tasks()
        status = client.status()
    if status.deleted.count:
        yield Check("deleted tasks", True, status.deleted.notice)
    for queue in status.queues:
        is_new = queue.name not in explained and queue.problem not in status.problems
        if queue.problem and is_new and not queue.problem.endswith("is starting"):
            # With the same rights, the probes above have passed: the daemon has yet to see what changed.
            fix = restart if is_service_user(paths) else "sudo task-agent doctor"
            yield Check(f"queue {queue.name}", False, queue.problem, fix)
