"""How much input is read. The limits are far above real files; see docs/reference/traces.md."""

MAX_RECORD_BYTES = 64 << 20
MAX_DEPTH = 64
# Decoded, a value takes up to a hundred times the room of its text.
MAX_VALUES = 5_000_000
MAX_CONTAINERS = 1_500_000
MAX_LENIENT_BYTES = 4 << 20  # of a record that goes through the standard library's parser

MAX_FILLER_BYTES = 32 << 20  # in a row: between records, or as zeros in a log

# A compressed file may unpack to so many times its size, and an allowance on top. A record takes
# about as long to handle as a kilobyte of text, so each counts as that much more.
MAX_EXPANSION = 2000
EXPANSION_ALLOWANCE_BYTES = 128 << 20
RECORD_WEIGHT_BYTES = 1 << 10
