"""What an index holds. `VERSION` changes whenever that, or its meaning, does."""

VERSION = 11

SCHEMA = """
CREATE TABLE source (json BLOB);  -- the log as it was: see file.py
CREATE TABLE facts (json BLOB);
CREATE TABLE bookmark (msgpack BLOB);  -- how to go on when the log has grown: see bookmark.py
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
CREATE UNIQUE INDEX tracks_of_strand ON tracks (strand, scope, track);

-- Where each prompt left the earlier ones: see forks.py. `at` counts tokens, not keys.
CREATE TABLE forks (admission INTEGER PRIMARY KEY, strand INT, at INT, matching INT, place INT);
CREATE VIEW counted_forks AS SELECT forks.*, request FROM forks
    JOIN requests ON event = admission WHERE counted;
CREATE TABLE anchors (key INTEGER PRIMARY KEY, strand INT);
CREATE TABLE places (key INTEGER PRIMARY KEY, place INT);

-- For the report. `holds` has a table's sizes, its path, and all that is held: blocks, or bytes.
-- `changes` has blocks entering (delta 1) and leaving (-1) a tier, each on its last token's strand.
CREATE TABLE holds (
    event INT, sequence INT, grp INT, blocks INT, unshared INT, held INT,
    strand INT, start INT, stop INT
);
CREATE TABLE changes (
    event INT, grp INT, scope INT, strand INT, start INT, stop INT, tier INT, delta INT
);

CREATE TABLE stores (event INT, origin TEXT, blocks INT, scope INT, grp INT);
CREATE INDEX stores_by_event ON stores (event);
CREATE TABLE losses (
    id INTEGER PRIMARY KEY, event INT, cause TEXT, request TEXT, grp INT, idle REAL, blocks INT,
    is_eviction INT,  -- as `stats()` counts them
    scope INT, evictor INT  -- the scopes of the blocks, and of the sequence that caused the loss
);
CREATE INDEX losses_by_event ON losses (event);
-- See occupancy.py.
CREATE TABLE occupancy (
    event INT, space INT, time REAL, held INT, idle INT, host INT, size INT, host_size INT,
    PRIMARY KEY (space, event)
) WITHOUT ROWID;

CREATE TABLE requests (
    event INTEGER PRIMARY KEY, time REAL, request TEXT, scope INT, tokens INT, reused INT,
    counted INT, loaded INT, strand INT
);
CREATE INDEX requests_by_name ON requests (request);
CREATE TABLE misses (
    admission INT, start INT, stop INT, cause TEXT,
    event INT, request TEXT, grp INT, idle REAL, scope INT, differs_at INT
);
CREATE INDEX misses_of_request ON misses (admission);
CREATE VIEW counted_misses AS
    SELECT misses.*, requests.request AS victim, requests.scope AS victim_scope,
        (SELECT evictor FROM losses WHERE losses.event = misses.event) AS evictor
    FROM misses JOIN requests ON requests.event = admission WHERE counted;
CREATE TABLE store_notes (admission INT, event INT, what TEXT, start INT, stop INT, fault TEXT);
CREATE INDEX store_notes_of_request ON store_notes (admission);
CREATE TABLE skips (admission INT, start INT, stop INT);
CREATE INDEX skips_of_request ON skips (admission);

-- `began` is null for one that a checkpoint brought in; `ended`, for one that did not end.
CREATE TABLE sequences (
    id INTEGER PRIMARY KEY, request TEXT, kind TEXT, scope INT, first INT, last INT, began REAL,
    ended INT
);
CREATE INDEX sequences_by_name ON sequences (request);
"""
