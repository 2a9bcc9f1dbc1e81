"""Records of what a function asks of torch: making one, judging it, rewriting it and running it."""
