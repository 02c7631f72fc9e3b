"""The agent's cache: things that can be made again, kept under a size cap."""
