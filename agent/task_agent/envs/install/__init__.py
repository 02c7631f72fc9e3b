"""Stage 3: find the interpreter and carry out a plan, by running the portable program here or in a container."""
