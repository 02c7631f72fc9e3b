"""Runs machine-learning tasks from queues on your own GPU machines."""

__version__ = "0.1.0"
