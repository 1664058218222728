"""Playing the traffic that a log records against other caches."""
