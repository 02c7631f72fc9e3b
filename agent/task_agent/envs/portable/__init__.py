"""The program that builds environments wherever the task will run: on this machine, in a container, or in a pod.

It runs on the task's interpreter, where the agent is not installed, so it keeps to Python 3.6 and the standard library.
`start.sh` finds a Python and starts `main`, which reads one of the requests in `protocol`.
"""
