"""The task-agent command. Quick commands import only what they use."""
