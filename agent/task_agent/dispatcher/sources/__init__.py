"""Where a queue's tasks come from."""
