#!/bin/sh
# usage: build.sh CODE_ROOT ENV_DIR [--globally]   Builds the environment; ENV_DIR/activate.sh then enters it.
# TASK_AGENT_ENV_CACHE may name a folder that keeps bases, downloads and interpreters for later builds.
bundle=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$2" || exit
own=$(cd "$2" && pwd)/pythons
kept=${TASK_AGENT_ENV_CACHE:+$TASK_AGENT_ENV_CACHE/python}
rm -f "$2/.python-verified"

UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-${kept:-$own}} sh "$bundle/start.sh" standalone "$@"
status=$?
case $status in
0 | 137 | 143) ;; # done, or stopped
*)
    # The program may have been started on a damaged interpreter from the cache. On a fresh one, it deletes that.
    if [ -d "$kept" ] && [ ! -e "$2/.python-verified" ]; then
        UV_PYTHON_INSTALL_DIR=$own sh "$bundle/start.sh" standalone "$@"
        status=$?
    fi
    ;;
esac
[ $status = 69 ] || exit $status
if [ -e "$bundle/needs-python" ]; then
    echo "task-agent: there is no Python here, and uv could not provide one; use an image that has Python" >&2
    exit 1
fi
: >"$2/activate.sh"
echo '{}' >"$2/facts.json"
