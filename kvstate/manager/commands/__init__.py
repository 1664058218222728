"""What each call does, as events. These functions refuse nothing: their callers have planned."""
