"""This machine: its folders, clock, GPUs, disks and cache, and the files, logs and processes of its attempts."""
