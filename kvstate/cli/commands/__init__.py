"""One module for each command, or family of commands, with a `register(app)` function.

A module imports torch and other heavy packages inside its command, so that the others start fast.
"""
