"""A task's code: snapshots, mirrors, patches and checkouts."""
