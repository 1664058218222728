"""Reading workers' streams, to predict their hits or to record them."""
