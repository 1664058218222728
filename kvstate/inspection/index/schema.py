"""What an index holds. `VERSION` changes whenever that, or its meaning, does."""

VERSION = 5

SCHEMA = """
CREATE TABLE facts (json BLOB);
CREATE TABLE scopes (id INTEGER PRIMARY KEY, lora TEXT, salt TEXT);
CREATE TABLE checkpoints (event INTEGER PRIMARY KEY, snapshot BLOB);

-- Every token sequence that the log has shown, and what became of it: see history.py.
CREATE TABLE strands (
    id INTEGER PRIMARY KEY, parent INT, start INT, stop INT, key BLOB,
    event INT, request TEXT, scope INT
);
CREATE UNIQUE INDEX branches ON strands (parent, start, key);
CREATE TABLE tokens (strand INTEGER PRIMARY KEY, packed BLOB);
CREATE TABLE tracks (strand INT, scope INT, track INT, marks BLOB);
CREATE INDEX tracks_of_strand ON tracks (strand, scope, track);

-- Tokens entering (delta 1) and leaving (-1) a tier, from which the report draws the tree.
CREATE TABLE changes (
    event INT, grp INT, scope INT, strand INT, start INT, stop INT, tier INT, delta INT
);
CREATE TABLE stores (event INT, origin TEXT, blocks INT);
CREATE TABLE losses (
    id INTEGER PRIMARY KEY, event INT, cause TEXT, request TEXT, grp INT, idle REAL, blocks INT,
    is_eviction INT  -- as `stats()` counts them
);
CREATE INDEX losses_by_event ON losses (event);
-- See occupancy.py.
CREATE TABLE occupancy (
    event INT, space INT, time REAL, held INT, idle INT, host INT, size INT, host_size INT,
    PRIMARY KEY (space, event)
) WITHOUT ROWID;

CREATE TABLE requests (
    event INTEGER PRIMARY KEY, time REAL, request TEXT, scope INT, tokens INT, reused INT,
    counted INT, loaded INT
);
CREATE INDEX requests_by_name ON requests (request);
CREATE TABLE misses (
    admission INT, start INT, stop INT, cause TEXT,
    event INT, request TEXT, grp INT, idle REAL, scope INT, differs_at INT
);
CREATE INDEX misses_of_request ON misses (admission);
CREATE VIEW counted_misses AS SELECT misses.*, requests.request AS victim FROM misses
    JOIN requests ON requests.event = admission WHERE counted;
CREATE TABLE store_notes (admission INT, event INT, what TEXT, start INT, stop INT, fault TEXT);
CREATE INDEX store_notes_of_request ON store_notes (admission);
CREATE TABLE skips (admission INT, start INT, stop INT);
CREATE INDEX skips_of_request ON skips (admission);

-- `began` is null for one that a checkpoint brought in; `ended`, for one that did not end.
CREATE TABLE sequences (
    id INTEGER PRIMARY KEY, request TEXT, kind TEXT, first INT, last INT, began REAL, ended INT
);
CREATE INDEX sequences_by_name ON sequences (request);
"""
