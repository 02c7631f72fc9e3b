"""The messages between clients, the dispatcher and the workers, and the sockets that carry them."""
