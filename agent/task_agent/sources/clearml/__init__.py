"""Queues on a ClearML server."""
