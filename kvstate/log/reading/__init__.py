"""From files back to events, to the state at any event, and to a verdict on them."""
