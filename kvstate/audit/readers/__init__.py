"""One reader for each format. Each tells a ledger what its events mean."""
