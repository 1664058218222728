"""The manager. Every call takes one path:

    manager.py      checks the arguments and opens a command
    ../planning/    reads the state, and refuses or makes a plan
    commands/       emits the plan's events
    journal.py      gives each to the model, then to `LiveState.apply`, then to the pool and sinks

A command refuses only before its first event.
"""
