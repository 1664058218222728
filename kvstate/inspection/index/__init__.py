"""The index of a log: what one pass learns, kept in SQLite so that questions are quick."""
