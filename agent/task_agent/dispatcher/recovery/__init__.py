"""Repairing the daemon's own state after damage: the database, and the small files of the state folder."""
