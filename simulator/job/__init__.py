"""From a config to a finished run: all that is decided before the ranks start, and then their loop."""
