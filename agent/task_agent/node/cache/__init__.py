"""Things that can be made again, kept under a size cap."""
