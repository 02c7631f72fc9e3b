"""What an attempt has on this machine: its folders, the agent's records in them, and its processes."""
