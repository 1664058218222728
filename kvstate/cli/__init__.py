"""The `kvstate` command."""
