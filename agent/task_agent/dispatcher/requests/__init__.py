"""The handlers of clients' requests."""
