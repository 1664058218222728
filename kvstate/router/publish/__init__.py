"""From the cache's events to the protocol's, for an engine to carry or over ZMQ."""
