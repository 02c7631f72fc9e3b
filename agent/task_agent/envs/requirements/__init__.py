"""Stage 1: read what a task asks for, from its options, its recorded lists and its project's files."""
