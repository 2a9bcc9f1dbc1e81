"""Who takes part in a round, and how much work they finish."""
