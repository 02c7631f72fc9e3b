#!/bin/bash
# usage: job.sh FOLDER NAME MARKER LOG PYTHON [PATH...]
# The batch script: it runs FOLDER/launch.sh, and writes the exit record FOLDER/exit (task_agent/backend/exit_record.py).
# PYTHON copies the output to LOG. The task may write to the file systems of FOLDER and of each PATH.
# The agent asks it to stop the command with SIGVTALRM, and to kill it with SIGPROF; jobs have no other use for these.
marker=$3
cause=itself
command=
continued=
killed=
leftovers=
synced=
ended_by=

signal_command() { [ -n "$command" ] && kill -s "$1" -- "-$command" 2>/dev/null; }

# srun answers SIGTERM by killing its step, so it is spared, and Slurm is asked to signal the steps.
stop_command() {
    local group
    group=$(grep -shE "\) . [0-9]+ $command " /proc/[0-9]*/stat)
    if [[ $group == *" (srun) "* ]]; then
        kill -s TERM $(grep -vF ' (srun) ' <<<"$group" | cut -d' ' -f1) 2>/dev/null
        scancel --quiet --signal=TERM "$SLURM_JOB_ID"
    else
        signal_command TERM
    fi
}

# The marker is a variable, and so finds the processes that left the command's group.
marked() { grep -lszxF -- "$marker" /proc/[0-9]*/environ | cut -d/ -f3; }

signal_leftovers() {
    local found
    found=$(marked)
    signal_command "$1"
    [ -n "$found" ] && kill -s "$1" $found 2>/dev/null
}

# Slurm sends these two, in this order, to every process of a job that it ends. SIGCONT also ends a suspension.
trap 'continued=yes; [ $cause = itself ] && cause=unknown' CONT
trap 'cause=outside' TERM
trap 'cause=agent; stop_command' VTALRM
trap 'cause=agent killed=yes; signal_command KILL' PROF
trap 'signal_command USR1' USR1
trap 'signal_command USR2' USR2

# Either this job takes the ticket or the agent withdraws it, so no stray or requeued job ever runs the command.
cd "$1" && mv "$2.ticket" "$2.taken" || exit 1

code=143
if [ $cause = itself ]; then
    # With cat, the log still says why the command fails on a node that lacks its Python.
    exec 3> >(trap '' TERM USR1 USR2 && exec >>"$4" && { "$5" -I -S log_copier.py spare || cat; })
    logger=$!
    set -m # a group of its own, in which SIGINT is not ignored
    /bin/bash ./launch.sh >&3 2>&1 3>&- &
    command=$!
    set +m
    exec 3>&-
    [ $cause != agent ] || signal_command TERM # it came before there was a command
    # A trap ends `wait` early.
    while kill -0 $command 2>/dev/null; do wait $command; done
    wait $command
    code=$? ended_by=$cause
    # After a stop, the command's children have the rest of the grace. Whatever else is left gets two seconds.
    # A SIGTERM alone is no stop: it may have reached only this script, and no SIGKILL follows.
    while [[ ($cause = agent || ($cause = outside && $continued)) && ! $killed ]] && signal_command 0; do sleep 0.1; done
    for _ in {1..5}; do signal_leftovers 0 && sleep 0.05 || break; done # its helpers may be about to follow it
    leftovers=$(for pid in $(marked); do echo "killed $(head -c 200 "/proc/$pid/cmdline" | tr '\0\n' '  ')"; done 2>/dev/null)
    if signal_leftovers TERM; then
        for _ in {1..20}; do signal_leftovers 0 && sleep 0.1; done
    fi
    for _ in {1..50}; do signal_leftovers KILL && sleep 0.1 || break; done
    # On a full disk the last output waits for room, until the agent has the task killed.
    for ((waits = 0; waits < 100 || ${#killed} == 0; waits++)); do
        kill -0 $logger 2>/dev/null && kill -s WINCH 0 && sleep 0.01 || break
    done
    ! kill -0 $logger 2>/dev/null || ended_by=agent # the kill has cut the log short
    # Only this node can write out what it holds in memory, and only while the job lasts.
    if [ $code = 0 ]; then
        for path in . "${@:6}"; do [ ! -r "$path" ] || sync -f -- "$path" 2>>"$4" || code=74; done
        [ $code != 0 ] || synced=synced
    fi
fi
# A stop that came after the command had ended does not change its result.
[[ $ended_by != itself || $cause != agent ]] || cause=itself
printf '%s\n' "exit $code $cause" ${leftovers:+"$leftovers"} $synced >exit.new && mv exit.new exit
exit $code
