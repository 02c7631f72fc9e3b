"""Deciding which task starts next, and on which GPUs."""
