"""The answers as lines and tables for a terminal. Nothing here prints."""
