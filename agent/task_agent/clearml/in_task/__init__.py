"""Files that are copied to a task and run by its own Python, 3.6 or later. They cannot import the agent."""
