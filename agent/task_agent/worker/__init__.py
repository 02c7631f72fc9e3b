"""The worker: a process for each GPU group, which takes attempts from setup to their final outcome.

`core` holds the attempts that the dispatcher assigns. Each runs `state_machine` on a thread of its own, and the
stages are in `launching`, `monitoring` (with `stopping`) and `finishing`. They share a `context`, and each change
that they make to its `record` is reported by `core`. `closing` turns the backend's final status into an outcome.
"""
