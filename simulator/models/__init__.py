"""Making a run's module: a built-in network, or the user's own, fitted to the data."""
