"""The code that the docker and podman backends share. backend.py is the place to start."""
