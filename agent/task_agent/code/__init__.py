"""A task's code: taking snapshots of a user's folder, mirroring git repositories, and checking either out.

`checkout.place_code` is the way in for a worker. It uses `snapshot_store` for a snapshot and `repository` for a URL.
"""
