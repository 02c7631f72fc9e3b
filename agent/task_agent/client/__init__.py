"""The client library: submitting, listing, following and controlling tasks, and starting a daemon.

It prints nothing and installs no signal handler. What a user should read goes to a callback.
"""

from task_agent.client.core import Client, IfStopped

__all__ = ["Client", "IfStopped"]
