"""clearml-agent's commands and flags.

`parsing` and `flags` read its command line, and `queues` makes settings of that. `profiles` adds those to the daemon,
and `holding` stays with them. `execute`, `importing`, `init` and `workers` are one command each.
"""
