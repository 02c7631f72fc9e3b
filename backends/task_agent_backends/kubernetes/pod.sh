# usage: sh pod.sh FUNCTION [ARGUMENT...]. Everything that runs in an attempt's pod on the agent's behalf.
# `task` and `sidecar` are the two containers' commands; the agent runs the others through `exec`.
cd /task-agent || exit
mkfifo signals output 2>/dev/null

# Waits for the code, runs launch.sh, and writes the exit record (task_agent/backend/exit_record.py).
task() {
    if [ $$ != 1 ]; then # `kill -1` below would reach beyond the task
        echo "the pod shares a process namespace; remove hostPID and shareProcessNamespace from its template" >&2
        exit 1
    fi
    exec 3<>signals 4>output
    until [ -e delivered ] || [ -e stopped ]; do read -r _ <&3; done
    code=143 cause=agent
    if [ ! -e stopped ]; then
        # Signals come by way of a pipe, because a shell runs no trap while it waits for a command, and a command
        # that it does not wait for ignores SIGINT.
        while read -r name; do [ "$name" ] && kill -s "$name" -- -1; done <&3 2>/dev/null 4>&- &
        listener=$!
        ("$(command -v bash || echo sh)" scripts/launch.sh >>setup.log 2>&1 3<&- 4>&-)
        code=$?
        [ -e stopped ] || cause=itself
        kill -s KILL $listener
        wait $listener
        # What is left gets two seconds, or the rest of the grace after a stop.
        [ $cause = agent ] || end_leftovers
        tries=0
        while { [ $cause = agent ] || [ $((tries += 1)) -le 20 ]; } && [ ! -e killed ] && kill -s 0 -- -1; do
            sleep 0.1
        done
        kill -s KILL -- -1
    fi 2>/dev/null
    [ ! -e deleted ] || cause=outside
    { echo "exit $code $cause"; cat leftovers 2>/dev/null; } >task.result
    exit $code
}

# The command's helpers get a moment to follow it. What is left then is named, and sent SIGTERM.
end_leftovers() {
    for _ in 1 2 3; do kill -s 0 -- -1 && sleep 0.1 || return; done
    for process in /proc/[0-9]*; do
        [ "$process" = /proc/1 ] || { printf 'killed '; head -c 200 "$process/cmdline" | tr '\0\n' '  '; echo; }
    done >leftovers
    kill -s TERM -- -1
}

# Keeps the task's log and files within reach until the agent has collected them. $1 is the task's grace in seconds.
sidecar() {
    exec 3<>signals
    trap ': >deleted' TERM
    # The pipe ends when the other container does, however that came about.
    (cat output >>task.log; touch setup.end task.end) &
    until [ -e deleted ]; do sleep 86400 & wait $!; done
    [ -e delivered ] && [ ! -e collected ] && uncollected=yes
    signal TERM
    [ "$uncollected" ] || exit 0
    (sleep "$1"; signal KILL) &
    until [ -e collected ]; do sleep 0.5; done
    sleep 3 # for the last bytes to leave
}

# A second TERM is dropped: the task is already saving its work.
signal() {
    [ "$1" != KILL ] || true >killed
    if mkdir stopped 2>/dev/null || [ "$1" = KILL ]; then echo "$1" 1<>signals; fi
}

# Frees the log from offset $1 to $2, as the agent has done with its own copy.
trim() {
    fallocate --punch-hole --offset "$1" --length $(($2 - $1)) task.log
}

# Says what it lacks, then reads the size of an archive, the archive, and `go`.
# That is sent only once it is asked for, since BusyBox's head reads ahead and would swallow it.
# The arguments are the image's digest, the code's folder, and where uv is kept if there is a cache volume.
deliver() {
    [ -e delivered ] && echo delivered && echo 1<>signals && return
    if command -v uv >/dev/null || { [ -e "$3" ] && ln -sf "$3" uv; }; then echo code; else echo code uv; fi
    read -r size && head -c "$size" | (tar -x -o -f - -C / && cat >/dev/null) || exit
    echo unpacked && read -r go && [ "$go" = go ] || exit
    mkdir -p "$2" || exit
    echo "$1" >image
    if [ -e uv ] && [ ! -e "$3" ] && [ -w "${3%/*}" ]; then new=$(mktemp "$3.XXXXXX") && cp -p uv "$new" && mv "$new" "$3"; fi
    touch setup.log task.log delivered || exit
    echo delivered # not the exit code: a quick task may end, and take this process with it, before there is one
    echo 1<>signals
}

# Prints the log $1 from offset $2 until it is whole. Then, on stderr, its size and that stage's result.
follow() {
    echo $$ >follower
    touch "$1.log"
    exec 3<"$1.log"
    tail -c +$(($2 + 1)) <&3
    ticks=0
    until [ -e "$1.end" ]; do
        if [ $((ticks += 1)) -le 100 ]; then sleep 0.02; else sleep 0.5; fi
        read -r follower <follower
        [ "$follower" = $$ ] && cat <&3 || exit 1 # an agent that lost its connection has come back
    done
    size=$(wc -c <"$1.log")
    cat <&3
    echo "$size" >&2
    cat "$1.result" >&2 2>/dev/null || true
}

# Lists everything in the folder $1 but the path $2, each with what any write would change. It needs GNU's tools.
list_files() {
    find "$1" -mindepth 1 '(' -samefile "$2" -o -name __pycache__ ')' -prune -o -printf '%i %s %T@ %C@ %p\0' \
        >/task-agent/stamps && LC_ALL=C sort -z /task-agent/stamps
}

# Notes what the task is given in its tree $1, just before its launch.
inventory() {
    cd / && list_files "${1#/}" /dev/null >/task-agent/inventory.new && mv /task-agent/inventory.new /task-agent/inventory
    touch /task-agent/launched
    sleep 0.01 # file times move in ticks, and what the task writes must get others
}

# Prints an archive of what the task wrote in the tree above its attempt's folder $1. Its output folder $2 is left out
# unless it is named again among the further arguments. All are relative to the root.
collect() {
    cd / || exit
    tree=${1%/*} skipped=$2 output=$2 control=/task-agent
    shift 2
    for path; do [ "$path" != "$output" ] || skipped=/dev/null; done
    find "$tree" -type d ! -perm -500 -exec chmod u+rx {} ';' 2>/dev/null # folders that the task closed
    if [ ! -e $control/launched ]; then
        true
    elif [ -e $control/inventory ] && list_files "$tree" "$skipped" >$control/now &&
        LC_ALL=C comm -z -13 $control/inventory $control/now >$control/written; then
        cut -z -d' ' -f5- $control/written | tar -c -f - --null --no-recursion -T -
    else # as with BusyBox: the agent leaves out what has not changed
        set --
        for path in "$tree"/* "$tree"/.[!.]* "$tree"/..?*; do
            [ "$path" = "$skipped" ] || { [ ! -e "$path" ] && [ ! -L "$path" ]; } || set -- "$@" "$path"
        done
        [ $# = 0 ] || tar -c -f - "$@"
    fi
    code=$?
    touch $control/collected
    exit $code
}

"$@"
