"""Typed values that every other package shares: tasks, attempts, settings and errors. Nothing here does I/O."""
