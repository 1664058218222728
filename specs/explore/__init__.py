"""Breadth-first search of every state that small worlds can reach: `python -m specs.explore`."""
