"""Files, locks, free space, and getting data onto the disks."""
