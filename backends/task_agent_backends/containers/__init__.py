"""What the backends that run images share."""
