"""A task's private view of the folders that tasks share, in a mount namespace of its own.

The shim imports this file. A Slurm job runs a copy of it, as `python views.py VIEW_JSON COMMAND...`, on the task's own
interpreter, so it keeps to Python 3.6 and the standard library.
"""

import ctypes
import os
import pwd
import sys

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
# In a user namespace, the kernel refuses a remount that would drop one of these. mount has statvfs's numbers for them.
LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC

libc = ctypes.CDLL(None, use_errno=True)


def enter(writable: "list[str]", read_only: "list[str]", changes: str, work: str, forced: bool) -> None:
    """Move this process into the view, as far as the system allows. It must have only one thread.

    What it writes to a `writable` folder lands in `changes`; `work` is for the kernel, on the same file system. Where
    that cannot be arranged, such a folder is read-only too. An ordinary user needs a user namespace, and gets one only
    if that takes nothing away, or with `forced`.
    """
    as_root = os.geteuid() == 0
    if not (writable or read_only) or has_private_automounts():
        return
    if not as_root and not ((forced or not needs_real_ids()) and user_namespace_works()):
        return
    try:
        unshare(as_root)
    except OSError:  # root without CAP_SYS_ADMIN, as in a container
        return
    for folder in filter(os.path.isdir, read_only):
        make_read_only(folder)
    for number, folder in enumerate(writable):
        if not overlay(folder, f"{changes}/{number}", f"{work}/{number}", as_root):
            make_read_only(folder)


def unshare(as_root: bool) -> None:
    uid, gid = os.geteuid(), os.getegid()
    if libc.unshare(CLONE_NEWNS if as_root else CLONE_NEWNS | CLONE_NEWUSER):
        raise OSError(ctypes.get_errno(), "unshare")
    if not as_root:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    # What the machine mounts later still arrives here, and nothing that is mounted here leaves.
    if not mount("none", "/", "", MS_REC | MS_SLAVE):
        raise OSError(ctypes.get_errno(), "mount")


def user_namespace_works() -> bool:
    """Try a user namespace in a child. AppArmor may let a process in and refuse the rest, with no way back."""
    child = os.fork()
    if child == 0:
        try:
            unshare(as_root=False)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def needs_real_ids() -> bool:
    """Return whether this account needs other users' or groups' ids, which a user namespace hides."""
    try:
        names = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
    except KeyError:
        names = {str(os.geteuid())}
    has_groups = bool(set(os.getgroups()) - {os.getegid()})  # also the usual way to be allowed sudo
    has_subordinate_ids = any(line.partition(":")[0] in names for line in read_lines("/etc/subuid"))
    runs_containers = has_subordinate_ids and os.path.exists("/usr/bin/newuidmap")
    mounts_fuse = os.access("/dev/fuse", os.W_OK) and any(map(os.path.exists, ("/bin/fusermount", "/bin/fusermount3")))
    needs_nvidia_modprobe = os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm")
    # ssh refuses an included file unless it can see that root owns it.
    ssh_includes = os.access("/etc/ssh/ssh_config.d", os.R_OK) and bool(os.listdir("/etc/ssh/ssh_config.d"))
    return has_groups or runs_containers or mounts_fuse or needs_nvidia_modprobe or ssh_includes


def has_private_automounts() -> bool:
    """Return whether autofs has a folder whose mounts would not reach a new namespace. Under systemd they all do."""
    mounts = (line.partition(" - ") for line in read_lines("/proc/self/mountinfo"))
    return any(kind.startswith("autofs ") and " shared:" not in at and " master:" not in at for at, _, kind in mounts)


def overlay(folder: str, upper: str, work: str, as_root: bool) -> bool:
    try:
        os.makedirs(upper, exist_ok=True)
        os.makedirs(work, exist_ok=True)
    except OSError:
        return False
    options = f"lowerdir={escape(folder)},upperdir={escape(upper)},workdir={escape(work)}"
    options += "" if as_root else ",userxattr"
    # Without `volatile` (Linux 5.10), the task's exit waits until the whole file system of `upper` is synced.
    return any(mount("overlay", folder, "overlay", 0, options + more) for more in (",volatile", ""))


def make_read_only(folder: str) -> None:
    if mount(folder, folder, "", MS_BIND | MS_REC):
        mount("none", folder, "", MS_REMOUNT | MS_BIND | MS_RDONLY | (os.statvfs(folder).f_flag & LOCKED_FLAGS))


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> bool:
    names = map(os.fsencode, (source, target, kind))
    return not libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options))


def escape(path: str) -> str:
    return path.replace("\\", "\\\\").replace(",", "\\,").replace(":", "\\:")


def read_lines(path: str) -> "list[str]":
    try:
        with open(path, errors="replace") as file:
            return file.readlines()
    except OSError:
        return []


def main(view: str, *command: str) -> None:
    import json
    import signal

    # Python's start has changed its own copy of the variables, and how these signals are handled.
    with open("/proc/self/environ", "rb") as file:
        variables = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0") if item)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    enter(*json.loads(view))
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"task-agent: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main(*sys.argv[1:])
