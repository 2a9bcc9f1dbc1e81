"""The run folder and what the user sees of a run."""
