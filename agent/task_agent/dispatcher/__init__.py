"""The process that owns the database, the GPU leases and the sources."""
