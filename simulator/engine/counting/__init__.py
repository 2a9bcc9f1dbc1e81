"""Counting a model's arithmetic: for the choice of an engine, and for the simulated clock."""
