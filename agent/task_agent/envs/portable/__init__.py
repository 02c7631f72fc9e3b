"""The program that builds environments, wherever the task will run: this machine, a container, a pod, a cluster node.

It runs on the task's interpreter with no agent present, so it keeps to Python 3.6 and the standard library.
"""
