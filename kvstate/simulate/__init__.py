"""Replaying request traces through the real manager, to size a pool and choose a policy."""
