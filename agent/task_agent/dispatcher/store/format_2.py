"""Stored format 2, and the migration from format 1. Every BLOB is written by `rows.pack`."""

import os
import sqlite3
from typing import Any

from task_agent.dispatcher.file_use import tasks_used_by
from task_agent.dispatcher.store.errors import StoreDamaged
from task_agent.dispatcher.store.rows import Counters, add_checksum, pack, unpack
from task_agent.model.attempt import Attempt
from task_agent.model.resources import ResourceRequest
from task_agent.model.task import TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.layout_migration import link_format_1
from task_agent.node.paths import Paths

# There are no foreign keys: when one row is lost to damage, those that name it are what it is rebuilt from.
SCHEMA = """
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY,                -- never used twice; a local task's id
    id TEXT UNIQUE NOT NULL,
    name TEXT NOT NULL,
    source TEXT NOT NULL,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    outcome BLOB,
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,    -- retries used
    interrupts INTEGER NOT NULL DEFAULT 0,  -- requeues used
    blocked INTEGER NOT NULL DEFAULT 0,     -- it waits for another task
    batch INTEGER NOT NULL,                 -- the seq of the first task of its submit
    resources BLOB NOT NULL,
    priority INTEGER NOT NULL DEFAULT 0,
    position INTEGER NOT NULL,              -- among equal priorities, the lowest starts first
    held INTEGER NOT NULL DEFAULT 0,
    owner INTEGER,                          -- the submitter's uid
    project TEXT,                           -- the folder that it was submitted from
    sweep INTEGER,
    params BLOB,                            -- its point in the sweep's grid
    submitted_at REAL NOT NULL,
    ended_at REAL,
    ended_boot TEXT,                        -- with the next, its end by a clock that cannot be set
    ended_uptime REAL,
    has_files INTEGER NOT NULL DEFAULT 0,
    snapshot_store TEXT
);
CREATE INDEX tasks_queued ON tasks (queue, blocked, held, resources, priority DESC, position) WHERE state = 'queued';
CREATE INDEX tasks_by_state ON tasks (state, seq);
CREATE INDEX tasks_by_batch ON tasks (batch, state, blocked);
CREATE INDEX tasks_with_files ON tasks (queue, ended_boot, ended_uptime, ended_at) WHERE has_files;
CREATE INDEX tasks_by_store ON tasks (snapshot_store);
CREATE TABLE specs (task TEXT PRIMARY KEY NOT NULL, queue TEXT NOT NULL, spec BLOB NOT NULL);
CREATE TABLE sweeps (
    id INTEGER PRIMARY KEY,
    batch INTEGER UNIQUE NOT NULL,
    unwritten INTEGER NOT NULL,             -- how many of its last tasks have no row yet
    record BLOB NOT NULL
);
CREATE INDEX sweeps_unwritten ON sweeps (id) WHERE unwritten;
CREATE TABLE attempts (
    task TEXT NOT NULL,
    number INTEGER NOT NULL,
    open INTEGER NOT NULL,                  -- live, or ended and not yet reported: the leases and the outbox
    old_layout INTEGER NOT NULL DEFAULT 0,  -- its records may still be in the task's tree
    record BLOB NOT NULL,
    PRIMARY KEY (task, number)
);
CREATE INDEX attempts_open ON attempts (open) WHERE open;
CREATE INDEX attempts_old_layout ON attempts (open) WHERE old_layout;
CREATE TABLE dependencies (
    batch INTEGER NOT NULL,
    needs TEXT NOT NULL,
    kind TEXT NOT NULL DEFAULT 'after',     -- 'after' it has completed, or 'after-any' end
    PRIMARY KEY (needs, batch)
);
CREATE INDEX dependencies_by_batch ON dependencies (batch);
CREATE TABLE file_uses (task TEXT NOT NULL, uses TEXT NOT NULL, PRIMARY KEY (task, uses));
CREATE INDEX file_uses_by_used ON file_uses (uses);
CREATE TABLE memory (key TEXT PRIMARY KEY, value BLOB NOT NULL, written_at REAL NOT NULL);
"""
_FORMAT_1_TABLES = ("dependencies", "attempts", "memory", "tasks")
_COPY = """
INSERT INTO tasks (
    seq, id, name, source, queue, state, outcome, attempts, failures, interrupts, blocked, batch, resources, position,
    submitted_at, ended_at, has_files, snapshot_store
) SELECT
    seq, id, name, source, queue, state, checked(outcome), attempts, failures, interrupts, blocked, seq,
    resources(gpus), seq, submitted_at, ended_at, has_files, snapshot_store
FROM old_tasks;
INSERT INTO specs SELECT id, queue, checked(spec) FROM old_tasks WHERE spec IS NOT NULL;
INSERT INTO attempts SELECT task, number, open, 1, checked(record) FROM old_attempts ORDER BY rowid;
INSERT INTO dependencies (batch, needs) SELECT seq, needs FROM old_dependencies JOIN old_tasks ON id = task;
INSERT INTO memory SELECT key, checked(value), written_at FROM old_memory;
"""


def convert_tables(db: sqlite3.Connection) -> None:
    db.create_function("checked", 1, _with_checksum)
    db.create_function("resources", 1, _resources)
    (last_seq,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()
    for (index,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL").fetchall():
        db.execute(f"DROP INDEX {index}")
    for table in _FORMAT_1_TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.executescript(SCHEMA + _COPY)
    for table in _FORMAT_1_TABLES:
        db.execute(f"DROP TABLE old_{table}")
    db.execute("INSERT INTO memory VALUES ('counters', ?, 0)", (pack(Counters(last_seq)),))


def convert_folders(db: sqlite3.Connection, paths: Paths) -> None:
    """Link each attempt into the agent's tree, and record which tasks have files and whose files they use."""
    specs = dict(_readable(db, "SELECT task, spec FROM specs", TaskSpec))
    attempts = _readable(db, "SELECT task, record FROM attempts", Attempt)
    for task, attempt in attempts:
        link_format_1(paths, attempt.id, live=attempt.outcome is None)
        if os.path.lexists(AttemptFolder.of(paths, attempt.id).layer):
            db.execute("UPDATE tasks SET has_files = 1 WHERE id = ?", (task,))
        if attempt.spec:
            specs[task] = attempt.spec
    for task, spec in specs.items():
        for used in tasks_used_by(spec, paths) - {task}:
            db.execute("INSERT INTO file_uses VALUES (?, ?)", (task, used))
    if attempts:
        os.sync()  # the links must be on disk before a database that counts on them


def _readable(db: sqlite3.Connection, query: str, kind: type[Any]) -> list[tuple[str, Any]]:
    """Return each task and record that decodes. Damaged ones are left to the check that follows a migration."""
    found = []
    for task, stored in db.execute(query):
        try:
            found.append((task, unpack(stored, kind)))
        except StoreDamaged:
            continue
    return found


def _with_checksum(stored: Any) -> Any:
    return add_checksum(stored) if isinstance(stored, bytes) else stored


def _resources(gpus: Any) -> bytes:
    """Convert format 1's number of GPUs, in which -1 meant "as the queue says"."""
    return pack(ResourceRequest(gpus if isinstance(gpus, int) and gpus >= 0 else None))
