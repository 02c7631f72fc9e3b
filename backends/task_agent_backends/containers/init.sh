# Process 1 of a container. It runs its arguments with their output in the log, passes SIGTERM on to every process,
# and adds what happened to the record. It needs only a POSIX shell. Its variables begin with an underscore, since
# it would pass on its own value for one that the task was given.
_control=/.task-agent

{ read -r _line && read -r _line; } <$_control/record && exit 125  # started a second time
exec >>$_control/log 2>&1 </dev/null
note() { echo "$*" >>$_control/record; }
note started

# With --pid=host this is not process 1, and -1 would be the whole machine.
signal() { if [ $$ = 1 ]; then kill -"$1" -1; else kill -"$1" -"$_command"; fi 2>/dev/null; }
stop() { _told=yes _woken=yes; signal TERM; }

# Podman does not always notice that the kernel killed a process for lack of memory.
count_kills() {
    for _events in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ -r $_events ] && while read -r _key _count; do [ "$_key" = oom_kill ] && _kills=$_count; done <$_events
    done
}
count_kills
_kills_before=$_kills

# The command writes to a pipe, since `>/dev/stderr` would empty a file. On a full disk it waits.
if command -v cat >/dev/null; then
    (trap '' TERM HUP; until cat; do sleep 1 || break; done <$_control/pipe) 2>/dev/null &
    _copier=$!
    exec >$_control/pipe 2>&1
fi

# In a session of its own, so that the command's `kill 0` is not taken for a stop from outside.
command -v setsid >/dev/null && set -- setsid "$@"
_told=
(trap - INT QUIT; exec "$@") &
_command=$!
trap stop TERM
exec >/dev/null 2>&1
# Process 1 gets no signal that came before its trap.
[ -e $_control/stop ] && [ -z "$_told" ] && stop

while _woken=; wait $_command; _code=$?; [ "$_woken" ] && [ $_code -gt 128 ]; do :; done
note exited $_code
[ "$_told" ] && note told
count_kills
[ "$_kills" = "$_kills_before" ] || note out-of-memory

# What is left gets two seconds, or the rest of the grace after a stop. The kernel kills it when this exits.
[ "$_told" ] || signal TERM
_waits=0
while { signal 0 || kill -0 "$_copier"; } && { [ "$_told" ] || [ $((_waits += 1)) -le 200 ]; }; do
    sleep 0.01 || { wait "$_copier"; break; }
done
[ $$ = 1 ] || signal KILL
exit $_code
