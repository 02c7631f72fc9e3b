"""What runs around a task's command, outside the agent: the shim, the log copier and the private view.

These modules use only the standard library and relative imports. The shim imports this folder as the top-level package
`wrapper`, and containers and batch jobs run copies of single files.
"""
