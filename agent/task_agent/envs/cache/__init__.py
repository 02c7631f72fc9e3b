"""Stage 4: keep what was installed for later tasks, and verify it before each use."""
