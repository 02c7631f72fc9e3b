"""The circus process that keeps the dispatcher and the workers alive."""
