"""One file a method: the paper, the update rule, our departures, and then the code."""
