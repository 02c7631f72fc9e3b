"""Files that are copied to a task, and run by its own Python: any version, and no part of the agent at hand."""
