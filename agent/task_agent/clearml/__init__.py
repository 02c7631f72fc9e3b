"""Everything that knows ClearML. Each subpackage imports only from those listed after it.

commands  clearml-agent's commands and flags
source    the source that takes tasks from a server's queues and reports on them
config    clearml.conf and clearml-agent's command line, translated into queue settings
in_task   files that run inside a task, in the task's own Python
"""
