"""The shim: the parent of one attempt's command. It outlives the agent, owns the process tree, and records the exit.

It runs as `python -I -S shim.py FOLDER LOCK_FD`, with the marshalled launch on stdin and the task's log on stdout and
stderr. It holds the lock while it lives. It does all its imports first, so that an upgrade cannot remove a module that
it needs. SIGUSR1 asks the task to stop, SIGUSR2 kills it, and SIGTERM means a shutdown. ../exit_record.py describes
the record.
"""

import _thread
import ctypes
import marshal
import os
import resource
import sys
import time

from . import log_copier, views

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the same with plain numbers; importing enum would cost every task 3 ms

PR_SET_CHILD_SUBREAPER = 36
RLIMIT_LOCKS = 10
SETTLE_S = 0.25  # for the command's helpers to notice that it has exited, and follow
LEFTOVER_GRACE_S = 2.0  # for what is still running after that
UNKILLABLE_S = 5.0  # from SIGKILL until a process is reported as unkillable
UNCOLLECTED_S = 2.0  # for a new worker to collect the result
FIRST_LINE_BYTES = 128
ViewArguments = tuple[list[str], list[str], str, str, bool]  # of `views.enter`
SIGNALS = {signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        fields = read(f"/proc/{name}/stat").rpartition(")")[2].split() if name.isdigit() else []
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return found


def signal_tree(number: int) -> None:
    for pid in descendants():
        try:  # noqa: SIM105 - contextlib would cost every task a millisecond
            os.kill(pid, number)
        except OSError:
            pass


def oom_kills() -> str:
    return read("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0]


def write_record(descriptor: int, *words: object) -> None:
    """Overwrite the record's first line in place, which needs no free space and is never seen half-written."""
    line = " ".join(map(str, words)).ljust(FIRST_LINE_BYTES - 1) + "\n"
    os.pwrite(descriptor, line.encode(), 0)
    os.fsync(descriptor)


def append_to_record(descriptor: int, lines: list[str]) -> None:
    """Add lines to the record if the disk has room. Its modification time is kept, as that tells the time of exit."""
    before = os.fstat(descriptor)
    try:
        os.pwrite(descriptor, "".join(f"\n{line}\n" for line in lines).encode(), before.st_size)
        os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))
    except OSError:
        pass


def set_mark(mark: int) -> None:
    """Let the agent find this process and its descendants, should the shim be killed."""
    try:  # noqa: SIM105
        resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))
    except ValueError:  # an administrator has lowered the hard limit
        pass


def exec_command(
    argv: list[str], cwd: str, environment: dict[str, str], cgroup: str | None, view: ViewArguments | None, output: int
) -> None:
    """Turn this child of the shim into the command. Never returns."""
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.setsid()
        if cgroup:
            with open(f"{cgroup}/cgroup.procs", "w") as members:
                members.write("0")
        for number in (signal.SIGPIPE, signal.SIGXFSZ, *SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if view:
            views.enter(*view)
        os.chdir(cwd)
        os.execvpe(argv[0], argv, environment)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        os.write(2, f"task-agent: cannot run {argv[0]!r}: {why}\n".encode())
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        os._exit(126)


def record_leftovers(record: int) -> None:
    """Record the command line of each process that is about to be killed."""
    commands = (read(f"/proc/{pid}/cmdline")[:200].replace("\0", " ").replace("\n", " ") for pid in descendants())
    append_to_record(record, [f"killed {command}" for command in commands if command])


def supervise(command: int, grace_s: float, record: int) -> tuple[int, str]:
    """Pass on signals until every descendant has ended. Return the command's exit code and the cause of its end."""
    code, cause, oom_before = 0, "itself", oom_kills()
    term_at = kill_at = None
    while True:
        exited = False
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid == command:
                    code, exited = os.waitstatus_to_exitcode(status), True
                    if cause == "itself" and code in (-signal.SIGKILL, 137) and oom_kills() != oom_before:
                        cause = "oom"
        except ChildProcessError:
            return (128 - code if code < 0 else code), cause
        now = time.monotonic()
        if exited and kill_at is None:
            term_at = now + SETTLE_S
            kill_at = term_at + min(grace_s, LEFTOVER_GRACE_S)
        if term_at is not None and now >= term_at:
            term_at = None
            record_leftovers(record)
            signal_tree(signal.SIGTERM)
        wait_s = 3600.0 if kill_at is None else max(min(kill_at, term_at or kill_at) - now, 0.02)
        if kill_at is not None and now >= kill_at:
            signal_tree(signal.SIGKILL)
            if now > kill_at + UNKILLABLE_S:
                write_record(record, "started", os.getpid(), command, "unkillable", *descendants()[:8])
                wait_s = 5.0
        received = signal.sigtimedwait(SIGNALS, wait_s)
        if received and received.si_signo in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            if kill_at is None:
                cause = "outside" if received.si_signo == signal.SIGTERM else "agent"
                # The agent times its own stops, and may allow more than the queue's grace.
                kill_at = time.monotonic() + (grace_s if cause == "outside" else 86400)
                if received.si_signo != signal.SIGUSR2:
                    signal_tree(signal.SIGTERM)
            if received.si_signo == signal.SIGUSR2:
                kill_at = min(kill_at, time.monotonic())


class Copier:
    """Copies the task's output on a thread."""

    def __init__(self, pipe: int, folder: str) -> None:
        self._finish = os.eventfd(0)
        self._busy = _thread.allocate_lock()
        self._busy.acquire()
        _thread.start_new_thread(self._copy, (pipe, f"{folder}/spare"))

    def _copy(self, pipe: int, spare: str) -> None:
        log_copier.copy(pipe, 1, self._finish, spare)
        self._busy.release()

    def finish(self, record: int, command: int) -> bool:
        """Wait for the last output to reach the log. Return False if the task is killed while the disk is full."""
        os.eventfd_write(self._finish, 1)
        while not self._busy.acquire(timeout=1):
            write_record(record, "started", os.getpid(), command, "disk-full")
            if signal.sigtimedwait({signal.SIGUSR2}, 0):
                return False
        return True


def sync_if_uncollected(record: int, worker: int) -> None:
    """Write the task's files to disk if no worker is there to do it, as while the daemon is stopped."""
    if os.path.exists(f"/proc/{worker}"):
        return
    deadline = time.monotonic() + UNCOLLECTED_S
    while os.fstat(record).st_nlink and time.monotonic() < deadline:
        time.sleep(0.05)
    if os.fstat(record).st_nlink:
        os.sync()
        append_to_record(record, ["synced"])
        os.fsync(record)


def main() -> None:
    folder, lock, worker = sys.argv[1], int(sys.argv[2]), os.getppid()
    os.set_inheritable(lock, False)
    argv, cwd, environment, grace_s, cgroup, view, mark = marshal.load(sys.stdin.buffer)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    record = os.open(f"{folder}/record", os.O_WRONLY | os.O_CREAT, 0o600)
    # circus kills all descendants of a worker that it stops, so the shim must not be one.
    if os.fork():
        os._exit(0)
    shim = os.getpid()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Durable before the command can run: an attempt with an empty record has not started, even after a power loss.
    write_record(record, "started", shim, 0)
    pipe, output = os.pipe()
    command = os.fork()
    if command == 0:
        set_mark(mark)
        exec_command(argv, cwd, environment, cgroup, view, output)
    os.close(output)
    copier = Copier(pipe, folder)
    write_record(record, "started", shim, command)
    code, cause = supervise(command, grace_s, record)
    if not copier.finish(record, command):
        cause = "agent"
    write_record(record, "exit", code, cause)
    os.close(lock)
    try:
        sync_if_uncollected(record, worker)
    finally:
        os._exit(0)
