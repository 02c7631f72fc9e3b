# Process 1 of a container. It runs its arguments with their output in the log, passes SIGTERM on to every process,
# and writes the exit record (task_agent/backend/exit_record.py), with notes of its own on how far it got.
# It needs only a POSIX shell. Its variables begin with an underscore, so that none overwrites one of the task's.
_control=/.task-agent

{ read -r _line && read -r _line; } <$_control/record && exit 125  # started a second time
exec >>$_control/log 2>&1 </dev/null
note() { echo "$*" >>$_control/record; }
note started

# With --pid=host this is not process 1, and -1 would be the whole machine.
signal() { if [ $$ = 1 ]; then kill -"$1" -1; else kill -"$1" -"$_command"; fi 2>/dev/null; }
stop() { _stopping=yes _woken=yes; signal TERM; }

# Podman does not always notice that the kernel killed a process for lack of memory.
count_kills() {
    for _events in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ -r $_events ] && while read -r _key _count; do [ "$_key" = oom_kill ] && _kills=$_count; done <$_events
    done
}
count_kills
_kills_before=$_kills

# The command writes to a pipe, since `>/dev/stderr` would empty a file. On a full disk it waits.
# log_copier.py needs a Python. Without one, cat drops what it holds when a write fails, and the log says so.
copy() {
    trap '' TERM HUP
    [ -e $_control/copier ] && . $_control/copier && return
    until cat; do
        until echo "[task-agent: some output was lost here, as the disk was full]"; do sleep 1 || return; done
    done
}
_copier=
if command -v cat >/dev/null; then
    copy <$_control/pipe 2>/dev/null &
    _copier=$!
    exec >$_control/pipe 2>&1
fi

# In a session of its own, so that the command's `kill 0` is not taken for a stop from outside.
command -v setsid >/dev/null && set -- setsid "$@"
_stopping=
(trap - INT QUIT; exec "$@") &
_command=$!
trap stop TERM
exec >/dev/null 2>&1
# Process 1 gets no signal that came before its trap.
[ -e $_control/stop ] && [ -z "$_stopping" ] && stop

while _woken=; wait $_command; _code=$?; [ "$_woken" ] && [ $_code -gt 128 ]; do :; done
count_kills
_cause=itself
[ "$_stopping" ] && _cause=outside
[ $_code != 0 ] && [ "$_kills" != "$_kills_before" ] && _cause=oom
[ "$_stopping" ] && [ -e $_control/stop ] && _cause=agent
note exit $_code $_cause

# Sets _left to the processes that the command has left running, and fails if there are none.
find_leftovers() {
    _left=
    for _stat in /proc/[0-9]*/stat; do
        read -r _line <"$_stat" || continue
        _pid=${_line%% *}
        set -- ${_line##*) } # its state, parent and group
        case $1:$_pid in Z:* | *:$$ | *:"$_copier") continue ;; esac
        [ "$2" != "$_copier" ] && { [ $$ = 1 ] || [ "$3" = $_command ]; } && _left="$_left $_pid"
    done
    [ "$_left" ]
}

# Waits for $1 hundredths of a second at most. After a stop, for the rest of the grace.
await_leftovers() {
    _waits=0
    while find_leftovers && { [ "$_stopping" ] || [ $((_waits += 1)) -le "$1" ]; }; do
        sleep 0.01 || { [ -z "$_stopping" ] || wait "$_copier"; break; }
    done
}

# The command's helpers get a moment to follow it. What is left then is named, and gets two seconds.
await_leftovers 25
if [ "$_left" ]; then
    for _pid in $_left; do
        _line=$(tr '\0\n' '  ' <"/proc/$_pid/cmdline") || read -r _line <"/proc/$_pid/comm"
        printf 'killed %.200s\n' "$_line" >>$_control/record
    done
    signal TERM
    await_leftovers 200
    _waits=0
    while find_leftovers && [ $((_waits += 1)) -le 100 ]; do kill -KILL $_left; done
fi

note draining
_waits=0
while kill -0 "$_copier" && { [ $$ = 1 ] || [ $((_waits += 1)) -le 200 ]; }; do
    # With --pid=host, a process that left the group may hold the pipe for good.
    if [ $$ = 1 ]; then wait "$_copier"; else sleep 0.01; fi
done
note drained

# A worker keeps a line in this pipe while it lives. With none, nobody else gets the task's files onto the disk.
if [ -p $_control/watched ]; then
    exec 3<>$_control/watched 4<$_control/watched 3>&-
    read -r _line <&4 || { sync && note synced && sync; }
fi
exit $_code
