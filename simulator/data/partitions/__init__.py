"""Ways to divide the samples among clients."""
