"""What a log is made of: its versions, its records and their payloads."""
