# GIT_SSH_COMMAND during setup: the user's own ssh command, with the configuration file that is the first argument.
config=$1
shift
export TASK_AGENT_SSH_FOLDER="${config%/*}"
ssh=${TASK_AGENT_SSH_COMMAND:-$(git config core.sshCommand || echo ssh)}
case $ssh in
*" -F"*) eval "$ssh" '"$@"' ;; # it has a file of its own, which a second -F would replace
*) eval "$ssh" '-F "$config" "$@"' ;;
esac
