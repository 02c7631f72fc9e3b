"""Stored format 1. Its text is that of the release, by which a file of this format is recognised."""

import sqlite3

SCHEMA = """
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used twice, so a local id never names two tasks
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
    gpus INTEGER NOT NULL DEFAULT -1,       -- -1: as the queue says
    submitted_at REAL NOT NULL,
    ended_at REAL,
    has_files INTEGER NOT NULL DEFAULT 0,
    snapshot_store TEXT,
    spec BLOB                               -- last, so that reading the rest does not read it
);
CREATE INDEX tasks_queued ON tasks (queue, blocked, gpus, seq) WHERE state = 'queued';
CREATE INDEX tasks_by_state ON tasks (state, seq);
CREATE INDEX tasks_with_files ON tasks (queue, ended_at) WHERE has_files;
CREATE INDEX tasks_by_store ON tasks (snapshot_store);
CREATE TABLE attempts (
    task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    number INTEGER NOT NULL,
    open INTEGER NOT NULL,  -- live, or ended and not yet reported: the leases and the outbox
    record BLOB NOT NULL,
    PRIMARY KEY (task, number)
);
CREATE INDEX attempts_open ON attempts (open) WHERE open;
CREATE TABLE dependencies (
    task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    needs TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    PRIMARY KEY (task, needs)
);
CREATE INDEX dependencies_needs ON dependencies (needs);
CREATE TABLE memory (key TEXT PRIMARY KEY, value BLOB NOT NULL, written_at REAL NOT NULL);
"""


def create(db: sqlite3.Connection) -> None:
    db.executescript(SCHEMA)
