"""ZeroMQ sockets between the command line, the dispatcher and the workers."""
