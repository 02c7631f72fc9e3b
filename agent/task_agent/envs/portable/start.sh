#!/bin/sh
# usage: start.sh COMMAND [ARGUMENTS]   Runs the program beside this file on any Python; it then finds the right one.
bundle=$(cd "${0%/*}" && pwd)
command=$1
shift
trusted=

run() {
    for python in "$TASK_AGENT_PYTHON" python python3 /opt/conda/bin/python "$UV_PYTHON_INSTALL_DIR"/*/bin/python3; do
        if "$python" -ESc 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null; then
            exec "$python" -EB "$bundle" "$command" "$bundle" "$@"
        fi
        [ ! -e "$bundle/only" ] || break
    done
}

# uv trusts the system's authorities, and those of the agent's machine. Where there are none, it has its own.
for folder in "$bundle/certificates" /etc/ssl/certs /etc/pki/tls/certs; do
    for file in "$folder"/*; do
        [ -e "$file" ] && trusted=${trusted:+$trusted:}$folder && break
    done
done
[ -z "$trusted" ] || export UV_SYSTEM_CERTS=1
[ ! -d "$bundle/certificates" ] || export SSL_CERT_DIR="$trusted${SSL_CERT_DIR:+:$SSL_CERT_DIR}"

run "$@"
if [ -e "$bundle/download" ] && read -r request <"$bundle/download"; then
    echo "task-agent: there is no Python here; asking uv for $request" >&2
    export TASK_AGENT_DOWNLOADED=1
    "${TASK_AGENT_UV:-uv}" python install --no-config --no-bin "$request" && run "$@"
fi
exit 69 # no Python
