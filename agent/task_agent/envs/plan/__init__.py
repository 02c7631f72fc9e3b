"""Stage 2: turn the requirements and the queue's settings into plans that can be carried out on any machine."""
