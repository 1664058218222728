"""The manager: commands that read the state, refuse or decide, and emit events.

`KVCacheManager` checks arguments and opens a command; the other modules decide, one concern each.
A command refuses only before its first event.
"""
