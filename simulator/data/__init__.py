"""From a source to samples indexed by client."""
