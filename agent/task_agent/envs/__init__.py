"""A task's Python environment: a sealed, shared base under a thin, private layer."""
