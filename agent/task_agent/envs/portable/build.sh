#!/bin/sh
# usage: build.sh CODE_ROOT ENV_DIR [--globally]   Builds the environment; ENV_DIR/activate.sh then enters it.
bundle=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$2" || exit
kept=${TASK_AGENT_ENV_CACHE:-$(cd "$2" && pwd)}
export UV_PYTHON_INSTALL_DIR="${UV_PYTHON_INSTALL_DIR:-$kept/pythons}"
[ -z "$TASK_AGENT_ENV_CACHE" ] || export UV_CACHE_DIR="${UV_CACHE_DIR:-$kept/uv}"

sh "$bundle/start.sh" alone "$@"
status=$?
[ $status = 69 ] || exit $status
if [ -e "$bundle/needs-python" ]; then
    echo "task-agent: there is no Python here, and uv could not provide one; use an image that has Python" >&2
    exit 1
fi
: >"$2/activate.sh"
echo '{}' >"$2/facts.json"
