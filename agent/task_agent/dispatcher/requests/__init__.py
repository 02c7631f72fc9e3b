"""Serving clients: the control socket, and one handler for each kind of request.

A handler takes the request and its `Caller`, and returns the reply. Handlers run on the dispatcher's thread, so one
that waits or has much to do is a coroutine: it works through tasks in chunks, and does slow file work on a thread.
"""
