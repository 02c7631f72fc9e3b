"""Everything that knows ClearML: its configuration, commands and queues, and what runs inside its tasks."""
