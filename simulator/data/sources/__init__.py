"""One file a source of data, and what they share."""
