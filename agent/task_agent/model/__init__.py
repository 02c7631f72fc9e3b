"""Plain typed values. Nothing here does I/O."""
