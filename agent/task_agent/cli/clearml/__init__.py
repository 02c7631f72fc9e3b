"""clearml-agent's commands and flags.

`parsing` and `flags` turn its command line into queues. `profiles` adds those to the daemon, and `holding` stays with
them. `execute`, `importing`, `init` and `workers` are one command each.
"""
