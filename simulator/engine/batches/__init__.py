"""From a client's samples to its batches, in the same way for every trainer."""
