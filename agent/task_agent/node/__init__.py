"""This machine: its GPUs, processes, disks and cache, and the files and logs of its attempts."""
