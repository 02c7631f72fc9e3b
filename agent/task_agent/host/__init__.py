"""This machine: its folders, files, processes and GPUs."""
