#!/bin/sh
# Runs train.py twice, cold and then warm, with a state folder and a daemon that are gone afterwards.
set -eu
demo=$(mktemp -d)
export TASK_AGENT_STATE_DIR="$demo/state" TASK_AGENT_CONFIG_DIR="$demo/config"
trap 'task-agent daemon --stop 2>/dev/null; task-agent cache prune >/dev/null; chmod -R u+w "$demo"; rm -rf "$demo"' EXIT
trap 'exit 130' INT TERM
mkdir "$demo/digits"
cp "$(dirname "$0")/train.py" "$(dirname "$0")/requirements.txt" "$demo/digits"
cd "$demo/digits"

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}
show task-agent run --name cold --gpus 0 train.py --lr 0.01
show task-agent run --name warm --gpus 0 train.py --lr 0.003
show task-agent ls
printf '\nWhere the time went, cold and warm:\n'
task-agent show 1 | grep '^attempt'
task-agent show 2 | grep '^attempt'
