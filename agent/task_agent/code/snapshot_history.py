"""Which commits and tags belong to a snapshot. Both the client and the snapshot store need to know."""

from task_agent.model.task import Snapshot


def missing_history(snapshot: Snapshot, base: Snapshot | None) -> str:
    """Return the history that `snapshot` has and `base` lacks, as input for `git pack-objects --revs`."""
    if not snapshot.head:
        return ""
    known: set[str] = set()
    if base and base.head:
        same_depth = base.shallow == snapshot.shallow
        known = {base.head, *base.refs.values()} if same_depth else {f"{base.head}^{{tree}}"}
    wanted = {snapshot.head, *snapshot.refs.values()} - known
    if not wanted:
        return ""
    lines = (*(f"--shallow {id}" for id in snapshot.shallow), *wanted, *(f"^{id}" for id in known))
    return "".join(f"{line}\n" for line in lines)
