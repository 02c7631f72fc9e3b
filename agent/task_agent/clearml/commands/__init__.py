"""clearml-agent's commands and flags.

`parsing` and `flags` read its command line, and `queues` turns that into queue settings. `profiles` adds those to the
daemon, and `foreground` keeps running while they are served.

`execute`, `init` and `workers` are one command each. `build`, `config` and `daemon` are the ClearML parts of the
commands of those names in `task_agent.cli`, which call them.
"""
