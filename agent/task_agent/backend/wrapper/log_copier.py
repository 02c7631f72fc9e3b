"""Copies a task's output from a pipe to its log, and loses none of it while the disk is full.

The task gets a pipe, not the log itself: `echo x >/dev/stderr` would open that anew and empty it. `cat` will not do,
since it drops what it has read when a write fails.

The shim imports this file. Containers and batch jobs run it as `python -I -S log_copier.py SPARE`, between the pipe
on stdin and the log on stdout, on the task's own Python. So it keeps to the standard library of Python 3.6.
"""

import os
import select
import sys
import time

SPARE_BYTES = 256 << 10  # more than a pipe and this process hold together
_MAX_PIPE_BYTES = 1 << 20


def make_spare(path: str) -> None:
    """Set space aside for the last output, so that a task that has filled the disk can still end."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.posix_fallocate(descriptor, 0, SPARE_BYTES)
    except OSError:  # the last output will have to wait for room
        pass
    finally:
        os.close(descriptor)


def copy(pipe: int, log: int, finish: int, spare: str) -> None:
    """Copy until the pipe's writers are gone. Once `finish` is readable, copy only what the pipe then holds."""
    events = select.poll()
    events.register(pipe, select.POLLIN)
    events.register(finish, select.POLLIN)
    while True:
        ready = dict(events.poll())
        data = os.read(pipe, _MAX_PIPE_BYTES if finish in ready else 1 << 16) if pipe in ready else b""
        last = not data or finish in ready
        while data:
            try:
                data = data[os.write(log, data) :]
            except OSError:  # the task waits, and loses nothing
                ready = dict(events.poll(0))
                task_ended = finish in ready or ready.get(pipe, 0) & select.POLLHUP
                if not (task_ended and _release_spare(spare)):
                    time.sleep(0.2)
        if last:
            return


def _release_spare(spare: str) -> bool:
    """Free the spare space, and return whether there was any."""
    try:
        had_room = os.stat(spare).st_size > 0
        os.truncate(spare, 0)
    except OSError:
        return False
    return had_room


def main() -> None:
    """Copy stdin to stdout. SIGWINCH, which other processes ignore, says that the task has ended."""
    import signal

    finish, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGWINCH, lambda *_: None)
    copy(0, 1, finish, sys.argv[1])


if __name__ == "__main__":
    main()
