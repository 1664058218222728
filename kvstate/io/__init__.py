"""What every part that writes files or feeds a thread needs, once."""
