"""File operations, locks, free space, and flushing data to disk."""
