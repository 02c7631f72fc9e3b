"""The task-agent command. It parses arguments and prints; `task_agent.client` does the work."""
