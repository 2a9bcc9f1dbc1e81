"""Forgetting clients: retraining without them, and the methods that approximate that."""
