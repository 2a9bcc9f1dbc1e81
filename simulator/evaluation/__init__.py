"""Scores of the global model and the personal ones."""
