"""Questions to a state: what would hit, what would fit, and what a command would have to take.

Nothing here emits an event or changes anything, so a replay answers as the live cache does.
"""
