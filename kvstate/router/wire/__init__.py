"""vLLM's KV event protocol: its events, block hashes, framing and addresses."""
